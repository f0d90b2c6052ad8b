# @package _global_
# For `optimus plan`: full training of a model of the size of Qwen3-VL-235B-A22B, on eight nodes.
defaults:
  - mixture_30b
  - override /shapes@shapes.llm: qwen3_235b_a22b

devices: 64
batch: 128
