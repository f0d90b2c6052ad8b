"""Reads the data sets that people have, and batches them. docs/data.md lists the layouts and the limits."""

from optimus_lightning.data.manifest import read_manifest
from optimus_lightning.data.media import load_audio, load_image
from optimus_lightning.data.module import ChatDataModule
from optimus_lightning.data.sample import Sample
from optimus_lightning.data.video import load_video

__all__ = ["ChatDataModule", "Sample", "load_audio", "load_image", "load_video", "read_manifest"]
