# @package _global_
# For `optimus plan`: a 72B model like DistTrain's, with an image generator. All figures are our assumption.
defaults:
  - /shapes@shapes.llm: llama_70b
  - override /cluster: a100

shapes:
  vision: {layers: 32, width: 1280, heads: 16}
  image: {layers: 32, width: 1536, heads: 24, generator: true}
devices: 1152
batch: 1920
recompute: true
mix:
  samples:
    - {tokens: 8192, items: {vision: 1, image: 1}, item_tokens: {vision: 1024, image: 4096}, weight: 30}
    - {tokens: 8192, items: {vision: 3, image: 1}, item_tokens: {vision: 1024, image: 4096}, weight: 35}
    - {tokens: 8192, items: {vision: 5, image: 2}, item_tokens: {vision: 1024, image: 4096}, weight: 25}
    - {tokens: 8192, items: {vision: 7, image: 4}, item_tokens: {vision: 1024, image: 4096}, weight: 10}
microbatch_size: 1
