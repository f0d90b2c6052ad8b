# @package _global_
# For `optimus plan`: full training of a model of the size of Qwen3-VL-30B-A3B, on one node.
defaults:
  - /shapes@shapes.llm: qwen3_30b_a3b
  - /shapes@shapes.vision: qwen3_vit
  - override /cluster: h200

devices: 8
batch: 32
recompute: true
schedules: [auto, balanced]
mix: # Text, images, and videos whose items are pairs of frames. It is our assumption.
  samples:
    - {tokens: 2048, weight: 2}
    - {tokens: 4096, items: {vision: 2}, item_tokens: {vision: 4096}, weight: 5}
    - {tokens: 8192, items: {vision: 16}, item_tokens: {vision: 1024}, weight: 3}
