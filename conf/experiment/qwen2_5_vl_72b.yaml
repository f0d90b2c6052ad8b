# @package _global_
# Not yet run. Full fine-tuning on 8 nodes of 8 GPUs with 80 GB each, 256 samples a step. It needs data.path=.
defaults:
  - qwen2_5_vl_7b
  - _self_

export: null # It takes about 300 GB of host memory and no GPU, so run `optimus export` afterwards.

model:
  name: Qwen/Qwen2.5-VL-72B-Instruct

trainer:
  num_nodes: 8
  accumulate_grad_batches: 4
