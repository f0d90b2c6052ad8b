# @package _global_
# For `optimus plan`: one of DIP's five setups.
defaults:
  - /shapes@shapes.llm: dit_30b
  - /shapes@shapes.text: qwen2_32b
  - override /cluster: h800

shapes:
  text: {vocabulary: 0, causal: true}
devices: 64
batch: 32
recompute: true
mix: # The diffusion transformer is the pipelined module. All these sizes, and the batch, are our assumption.
  samples:
    - {tokens: 4096, items: {text: 8}, item_tokens: {text: 256}, weight: 25}
    - {tokens: 6144, items: {text: 4}, item_tokens: {text: 256}, weight: 25}
    - {tokens: 8192, items: {text: 2}, item_tokens: {text: 256}, weight: 25}
    - {tokens: 8192, items: {text: 1}, item_tokens: {text: 256}, weight: 25}
llm: {pp: 8, tp: 8}
microbatch_size: 1
unfixed: [auto]
