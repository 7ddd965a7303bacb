"""The stored dataset: manifest, shards, side tables and statistics."""
