_target_: optimus_lightning.zoo.TinyLlavaDigits
batch_size: 16 # per device
max_images: 4
val_questions: 144 # all 360 held-out images
seed: ${seed}
