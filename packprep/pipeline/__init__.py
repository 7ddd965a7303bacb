"""Files to shards. Start at `api`, or at `stages`; docs/architecture.md draws the whole way."""
