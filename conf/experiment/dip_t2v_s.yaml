# @package _global_
# For `optimus plan`: one of DIP's five setups.
defaults:
  - /shapes@shapes.llm: dit_5b
  - /shapes@shapes.text: llama3_8b
  - override /cluster: h800

shapes:
  text: {vocabulary: 0, causal: true}
devices: 16
batch: 16
recompute: true
mix: # The diffusion transformer is the pipelined module. All these sizes, and the batch, are our assumption.
  samples:
    - {tokens: 4096, items: {text: 8}, item_tokens: {text: 256}, weight: 25}
    - {tokens: 6144, items: {text: 4}, item_tokens: {text: 256}, weight: 25}
    - {tokens: 8192, items: {text: 2}, item_tokens: {text: 256}, weight: 25}
    - {tokens: 8192, items: {text: 1}, item_tokens: {text: 256}, weight: 25}
llm: {pp: 4, tp: 4}
microbatch_size: 1
unfixed: [auto]
