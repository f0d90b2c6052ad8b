# The Hopper cluster of the Optimus paper. recipes/papers.py fits the two figures below to its 1536-GPU baselines.
defaults:
  - h100
  - _self_

efficiency: 0.601
message_microseconds: 2780
task_microseconds: 0 # its runtime replays nothing
