"""Plans, rank grids, workloads and cost models. Plain Python: nothing here imports torch."""
