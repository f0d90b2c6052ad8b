"""Cutting a model without rewriting it: layouts, batch splitting, replay and FLOP counts."""
