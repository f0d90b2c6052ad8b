layers: 27
width: 1152
heads: 16
mlp: 4304
