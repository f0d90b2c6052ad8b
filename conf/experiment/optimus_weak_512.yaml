# @package _global_
# For `optimus plan`: the Optimus paper's weak scaling.
defaults:
  - optimus_1536

devices: 512
batch: 256
