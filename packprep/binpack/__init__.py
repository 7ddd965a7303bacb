"""Lengths to rows. Knows nothing of files or tokens."""
