_target_: optimus_lightning.zoo.TwoEncodersDigits
llm: ${model.llm}
batch_size: 8 # per device
max_images: 3 # images and clips together
val_questions: 96 # 192 held-out digits
seed: ${seed}
