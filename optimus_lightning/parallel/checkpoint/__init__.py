"""Sharded checkpoints: their folders, their tensors, and writing and reading both."""
