# @package _global_
# For `optimus plan`: the Optimus paper's weak scaling.
defaults:
  - optimus_1536
  - override /shapes@shapes.vision: vit_11b

devices: 256
batch: 128
