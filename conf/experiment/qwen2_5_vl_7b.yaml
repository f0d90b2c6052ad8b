# @package _global_
# Not yet run. Full fine-tuning on one node of 8 GPUs with 80 GB each, 128 samples a step. It needs data.path=.
defaults:
  - finetune
  - _self_

model:
  name: Qwen/Qwen2.5-VL-7B-Instruct
  tune: full
  gradient_checkpointing: true

data:
  image_size: 896 # up to 1,024 tokens an image
  max_length: 4096
  batch_size: 1

trainer:
  accelerator: cuda
  devices: 8
  precision: bf16-mixed
  accumulate_grad_batches: 16
