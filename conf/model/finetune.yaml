_target_: optimus_lightning.zoo.FineTune
name: null # a Hub name or a folder
tune: lora # or projector, or full
parts: null # some of [encoder, projector, llm]; null suits `tune`
lr: null # null suits `tune`
encoder_lr: null
projector_lr: null
weight_decay: 0.0
warmup: 0.1 # steps, or their share
schedule: cosine # or linear, or constant
lora_rank: 16
lora_alpha: null # null is twice the rank
lora_dropout: 0.0
lora_targets: null # such as [q_proj, v_proj]; null is all linear layers of the blocks
adapter: null # a LoRA adapter to go on from
val_answers: 0 # generated answers that each validation prints
answer_tokens: 48
gradient_checkpointing: false
attn_implementation: null # null takes FlashAttention where it can
