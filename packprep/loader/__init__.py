"""Shards to batches: `loader` picks row ids, a `source` copies the rows, `assemble` adds labels."""
