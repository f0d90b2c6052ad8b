# @package _global_
# For `optimus plan`: the Optimus paper's strong scaling.
defaults:
  - optimus_1536

devices: 3072
