"""Shared prefixes: a common start is stored and computed once."""
