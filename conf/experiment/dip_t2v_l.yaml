# @package _global_
# For `optimus plan`: one of DIP's five setups.
defaults:
  - dip_t2v_s
  - override /shapes@shapes.llm: dit_30b
  - override /shapes@shapes.text: qwen2_32b

devices: 64
batch: 32
llm: {pp: 8, tp: 8}
