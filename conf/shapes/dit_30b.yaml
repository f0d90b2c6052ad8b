layers: 48
width: 6144
heads: 48
mlp: 24576
gated: true
causal: false
