# No family covers this model. experiment=two_encoders_digits adds its layout.
_target_: optimus_lightning.zoo.TwoEncoders
vision: facebook/dinov2-small
audio: openai/whisper-tiny
llm: HuggingFaceTB/SmolLM2-135M-Instruct
lr: 1e-3
