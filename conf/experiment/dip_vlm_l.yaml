# @package _global_
# For `optimus plan`: one of DIP's five setups.
defaults:
  - dip_vlm_s
  - override /shapes@shapes.llm: qwen2_72b
  - override /shapes@shapes.vision: vit_22b

devices: 64
batch: 32
llm: {pp: 8, tp: 8}
