layers: 80
width: 8192
heads: 64
kv_heads: 8
mlp: 28672
gated: true
vocabulary: 32000
