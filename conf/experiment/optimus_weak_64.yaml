# @package _global_
# For `optimus plan`: the Optimus paper's weak scaling.
defaults:
  - optimus_weak_128
  - override /shapes@shapes.vision: vit_11b

devices: 64
batch: 32
