# @package _global_
# For `optimus plan`: the Optimus paper's runs with two encoders.
defaults:
  - optimus_dual_11b_5b
  - override /shapes@shapes.vision: vit_22b
  - override /shapes@shapes.second: vit_11b
