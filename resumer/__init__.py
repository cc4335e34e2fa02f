"""Stop it any time, any way. Run the same command again. Get the same model, bit for bit."""

__version__ = "0.1.0"
