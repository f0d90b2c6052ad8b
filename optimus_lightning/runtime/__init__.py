"""Runs schedules on real ranks, and times them."""
