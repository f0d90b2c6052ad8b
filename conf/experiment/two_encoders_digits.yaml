# @package _global_
defaults:
  - override /model: two_encoders
  - _self_

trainer:
  max_steps: 80
  log_every_n_steps: 1
  enable_checkpointing: false # a checkpoint takes about 800 MB
