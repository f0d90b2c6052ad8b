"""Tensor parallelism with sequence parallelism, on plain shards of the user's own modules."""
