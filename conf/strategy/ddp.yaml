_target_: lightning.pytorch.strategies.DDPStrategy
find_unused_parameters: true # a batch without images leaves the encoder unused
