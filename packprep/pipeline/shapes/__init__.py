"""Records to examples: which columns a file has, and what they mean.

A file's first records decide its `Shape`, the column for each role. All are then read by it.

    first records -> head -> survey -> detect (or tokens, for ids) -> Shape
    record, Shape -> parse -> values -> sides (or plain) -> messages -> blocks -> Example

`known` lists the names of columns, and `forms` the names within messages. A value is taken out as
it is read, so what remains is known to be unread. `content` judges that, and `advice` finds a flag.
"""
