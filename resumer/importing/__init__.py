"""Checkpoints of other tools, read and matched to a model."""
