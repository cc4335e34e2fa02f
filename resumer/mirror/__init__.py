"""A second copy of a run, in a folder or behind an fsspec URL, laid out like a run folder."""
