layers: 32
width: 4096
heads: 32
kv_heads: 8
mlp: 14336
gated: true
vocabulary: 128256
