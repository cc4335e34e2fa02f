"""Other tools' checkpoints in, models out."""
