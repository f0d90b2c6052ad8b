layers: 63
width: 1792
heads: 16
mlp: 15360
