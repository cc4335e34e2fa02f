"""What a run shows: curves and the console."""
