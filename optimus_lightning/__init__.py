"""Pipelined training of multimodal LLMs for PyTorch Lightning."""
