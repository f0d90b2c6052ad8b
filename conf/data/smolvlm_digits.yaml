_target_: optimus_lightning.zoo.SmolVLMDigits
pretrained: ${model.pretrained}
batch_size: 2 # per device
max_images: 3
val_questions: 48 # 96 held-out images
seed: ${seed}
