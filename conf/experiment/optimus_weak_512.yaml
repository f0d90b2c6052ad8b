# @package _global_
# For `optimus plan`: the Optimus paper's weak scaling.
defaults:
  - /shapes@shapes.llm: gpt_175b
  - /shapes@shapes.vision: vit_22b
  - override /cluster: optimus_paper

devices: 512
batch: 256
recompute: true
mix:
  samples: [{tokens: 2048, items: {vision: 1}, item_tokens: {vision: 2048}}]
llm: {pp: 8, tp: 8, interleave: 12}
microbatch_size: 2
unfixed: [auto]
