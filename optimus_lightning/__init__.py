"""Pipelined training of multimodal LLMs for PyTorch Lightning. Importing it registers ``strategy="optimus"``."""

from optimus_lightning.callbacks.bubble_ratio import BubbleRatio
from optimus_lightning.callbacks.mfu import MFU
from optimus_lightning.checkpoint.export import export_checkpoint
from optimus_lightning.model.layout import Encoder, Layout
from optimus_lightning.planner.plan import Plan
from optimus_lightning.report.callback import Timeline
from optimus_lightning.strategy.strategy import OptimusStrategy

__all__ = ["MFU", "BubbleRatio", "Encoder", "Layout", "OptimusStrategy", "Plan", "Timeline", "export_checkpoint"]
