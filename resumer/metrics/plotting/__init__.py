"""Pictures of runs' curves. The modules here need matplotlib, so import them only to draw."""
