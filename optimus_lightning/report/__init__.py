"""Presents measurements. Nothing here measures."""

from optimus_lightning.report.bench_table import print_standings

__all__ = ["print_standings"]
