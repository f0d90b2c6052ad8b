layers: 28
width: 3584
heads: 28
mlp: 10240
gated: true
causal: false
