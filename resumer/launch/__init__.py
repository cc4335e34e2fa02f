"""Training in child processes: several ranks, restarts, and a watch for hangs. Imports no Paddle."""
