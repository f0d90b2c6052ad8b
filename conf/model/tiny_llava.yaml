_target_: optimus_lightning.zoo.TinyLlava
width: 64
vision_layers: 2
text_layers: 4
lr: 2e-3
