"""Races our schedules against PyTorch's pipelines, DDP and FSDP2: `run_bench(choose_settings(mode="real"))`."""

from optimus_lightning.bench.launch import BenchError, run_bench
from optimus_lightning.bench.results import Results
from optimus_lightning.bench.settings import Settings, SettingsError, choose_settings

__all__ = ["BenchError", "Results", "Settings", "SettingsError", "choose_settings", "run_bench"]
