# @package _global_
# For `optimus plan`: one of DIP's five setups.
defaults:
  - /shapes@shapes.llm: qwen2_72b
  - /shapes@shapes.vision: vit_22b
  - override /cluster: h800

devices: 64
batch: 32
recompute: true
mix: # 8,192 packed tokens with images of 728 px. Their counts, and the batch, are our assumption.
  samples:
    - {tokens: 8192, items: {vision: 0}, item_tokens: {vision: 2704}, weight: 15}
    - {tokens: 8192, items: {vision: 2}, item_tokens: {vision: 2704}, weight: 25}
    - {tokens: 8192, items: {vision: 6}, item_tokens: {vision: 2704}, weight: 25}
    - {tokens: 8192, items: {vision: 12}, item_tokens: {vision: 2704}, weight: 20}
    - {tokens: 8192, items: {vision: 24}, item_tokens: {vision: 2704}, weight: 10}
    - {tokens: 8192, items: {vision: 48}, item_tokens: {vision: 2704}, weight: 5}
llm: {pp: 8, tp: 8}
microbatch_size: 1
unfixed: [auto]
