# @package _global_
# For `optimus plan`: the Optimus paper's weak scaling.
defaults:
  - optimus_1536
  - override /shapes@shapes.llm: llama_70b

devices: 128
batch: 64
llm: {pp: 4, interleave: 6}
