_target_: optimus_lightning.zoo.FineTune
name: null # a Hub name or a folder
tune: lora # or projector, or full
lr: null # null suits `tune`
lora_rank: 16
gradient_checkpointing: false
attn_implementation: null # null takes FlashAttention where it can
