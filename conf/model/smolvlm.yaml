_target_: optimus_lightning.zoo.SmolVLM
pretrained: HuggingFaceTB/SmolVLM-256M-Instruct
lr: 3e-4
