"""Callbacks that report how well the devices are used."""
