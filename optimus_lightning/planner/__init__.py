"""Plans, the cost model, clusters, and the search over plans. Nothing here imports torch."""
