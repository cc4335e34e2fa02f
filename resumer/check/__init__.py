"""Trains a job for a few steps in three ways, and finds where they part. Only the probe's process imports Paddle."""
