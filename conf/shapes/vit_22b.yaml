layers: 48
width: 6144
heads: 48
