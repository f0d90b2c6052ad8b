"""Search over plans. Plain Python: nothing here imports torch."""
