# @package _global_
defaults:
  - override /model: smolvlm
  - _self_

trainer:
  max_steps: 40
  log_every_n_steps: 1
  enable_checkpointing: false # a checkpoint takes over 1 GB
