"""Measurements, each one command: `python -m benchmarks.speed` and `python -m benchmarks.crash_campaign`."""
