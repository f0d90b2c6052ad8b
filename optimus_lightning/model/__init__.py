"""Cutting a model without rewriting it: its parts, the division of their calls, their state and FLOPs."""
