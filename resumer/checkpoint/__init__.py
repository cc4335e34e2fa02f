"""One checkpoint on disk: its files, its manifest, and how it is written and read."""
