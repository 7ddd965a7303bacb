"""Records to examples: which columns a file has, and what they mean.

A file's first records decide its `Shape`, the column for each role. All are then read by it.

    first records -> survey -> detect (or tokens, for ids) -> Shape
    record, Shape -> parse -> sides -> Example
"""
