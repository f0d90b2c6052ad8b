# @package _global_
# For `optimus plan`: one of DIP's five setups.
defaults:
  - dip_vlm_s
  - override /shapes@shapes.llm: qwen2_32b

devices: 32
llm: {pp: 4, tp: 8}
