"""Optimizers and schedules from settings, and the update that they make."""
