"""The Engine, which every front end drives, and its collaborators. Begin with engine.py."""
