"""Ordinary LightningModules and DataModules for the recipes. They run under any strategy."""

from optimus_lightning.zoo.finetune import FineTune
from optimus_lightning.zoo.smolvlm import SmolVLM, SmolVLMDigits
from optimus_lightning.zoo.tiny_llava import TinyLlava, TinyLlavaDigits
from optimus_lightning.zoo.two_encoders import TwoEncoders, TwoEncodersDigits

__all__ = ["FineTune", "SmolVLM", "SmolVLMDigits", "TinyLlava", "TinyLlavaDigits", "TwoEncoders", "TwoEncodersDigits"]
