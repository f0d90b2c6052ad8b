# The Optimus paper's table calls this ViT-10B.
layers: 48
width: 4096
heads: 32
