"""Lengths to rows. Knows nothing of files or tokens.

Items of one length are interchangeable, so rows are planned from the histogram alone, as patterns,
and only then filled with items. A lower bound tells the search when to stop.

    [4, 4, 3, 3, 3, 3] -> {4: 2, 3: 4} -> 2 rows of (4, 3, 3) -> items [0, 3, 5], [1, 2, 4]
    lengths               histogram       search, patterns
"""
