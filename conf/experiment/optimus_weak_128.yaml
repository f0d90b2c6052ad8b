# @package _global_
# For `optimus plan`: the Optimus paper's weak scaling.
defaults:
  - /shapes@shapes.llm: llama_70b
  - /shapes@shapes.vision: vit_22b
  - override /cluster: optimus_paper

devices: 128
batch: 64
recompute: true
mix:
  samples: [{tokens: 2048, items: {vision: 1}, item_tokens: {vision: 2048}}]
llm: {pp: 4, tp: 8, interleave: 6}
microbatch_size: 2
unfixed: [auto]
