"""Bytes on disk: format, commit, search, retention, lock and mirror. Nothing here imports Paddle."""
