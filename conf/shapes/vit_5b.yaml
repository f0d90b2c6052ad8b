layers: 48
width: 3072
heads: 24
