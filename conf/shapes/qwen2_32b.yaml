layers: 64
width: 5120
heads: 40
kv_heads: 8
mlp: 27648
gated: true
vocabulary: 152064
