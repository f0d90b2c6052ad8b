# @package _global_
# For `optimus plan`: the Optimus paper's strong scaling.
defaults:
  - /shapes@shapes.llm: gpt_175b
  - /shapes@shapes.vision: vit_22b
  - override /cluster: optimus_paper

devices: 1536
batch: 1536
recompute: true
mix:
  samples: [{tokens: 2048, items: {vision: 1}, item_tokens: {vision: 2048}}]
llm: {pp: 8, tp: 8, interleave: 12}
microbatch_size: 2
unfixed: [auto]
