"""Attention that keeps a row's segments apart, on the best kernel at hand."""
