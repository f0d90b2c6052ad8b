"""From a checkpoint to files that other tools read."""
