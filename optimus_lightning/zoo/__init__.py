"""Ordinary LightningModules and DataModules for the recipes. They run under any strategy."""

from optimus_lightning.zoo.smolvlm import SmolVLM, SmolVLMDigits
from optimus_lightning.zoo.tiny_llava import TinyLlava, TinyLlavaDigits

__all__ = ["SmolVLM", "SmolVLMDigits", "TinyLlava", "TinyLlavaDigits"]
