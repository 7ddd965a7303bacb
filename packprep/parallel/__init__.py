"""Context parallelism: one batch cut into parts, a part for each rank."""
