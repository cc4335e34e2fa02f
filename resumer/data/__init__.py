"""Which samples come when, with which random draws, loaded by whom."""
