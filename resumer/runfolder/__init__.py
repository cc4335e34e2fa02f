"""One run on disk: its lock, its history, and which checkpoints it keeps and resumes from."""
