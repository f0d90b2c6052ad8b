# @package _global_
# What `make run` trains. The default LLaVA's layers take less time than their messages, so this one is wider.
model:
  width: 512
  lr: 5e-4
data:
  batch_size: 32
trainer:
  max_steps: 60
  accumulate_grad_batches: 3
  enable_checkpointing: false
