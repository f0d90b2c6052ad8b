"""Presents measurements. Nothing here measures."""

from optimus_lightning.report.bench_table import print_standings
from optimus_lightning.report.timelines import check_path, write_timelines

__all__ = ["check_path", "print_standings", "write_timelines"]
