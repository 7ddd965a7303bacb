"""Tokenized records, and how they are fitted to a row."""
