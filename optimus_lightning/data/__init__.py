"""Manifests, media and the DataModule."""
