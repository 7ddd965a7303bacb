"""Shards to tensors, and attention that keeps documents apart."""
