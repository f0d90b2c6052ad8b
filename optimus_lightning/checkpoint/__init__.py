"""Saving and loading across plans, earlier formats, and export."""
