# @package _global_
# model.name= or data.path= on the command line chooses this experiment.
defaults:
  - override /model: finetune
  - override /data: chat
  - _self_

save_every: 200
export: huggingface

trainer:
  devices: auto # all GPUs, or one CPU process
  precision: auto
  max_steps: -1
  max_epochs: null # one, unless max_steps is set
  log_every_n_steps: 1
