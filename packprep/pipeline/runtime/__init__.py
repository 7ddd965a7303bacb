"""Runs tasks, here or on a cluster. Knows nothing of tokens."""
