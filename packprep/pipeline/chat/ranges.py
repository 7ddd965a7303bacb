"""Ranges of characters."""

from collections.abc import Iterable

TextRange = tuple[int, int]


def merge(spans: Iterable[TextRange]) -> list[TextRange]:
    """Joins sorted ranges that touch, and drops empty ones."""
    merged: list[TextRange] = []
    for start, end in spans:
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        elif start < end:
            merged.append((start, end))
    return merged


def subtract(spans: list[TextRange], holes: Iterable[TextRange]) -> list[TextRange]:
    """([(0, 9)], [(2, 4)]) -> [(0, 2), (4, 9)]"""
    for left, right in holes:
        both = [own for a, b in spans for own in ((a, min(b, left)), (max(a, right), b))]
        spans = [(a, b) for a, b in both if a < b]
    return spans
