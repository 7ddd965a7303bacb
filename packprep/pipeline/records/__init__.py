"""Records to examples: which columns a file has, and what they mean.

Two tables say what packprep understands, and most additions are an entry in one of them:

    shapes.py     the known shapes, which name the columns of a record. Start here.
    forms.py      how each format spells the keys of messages, parts, tools and training marks

A file's first records decide its `Shape`, and all its records are then parsed by that:

    first records -> survey.py -> detect.py, with choose.py or else token_ids.py -> Shape
    record, Shape -> parse.py, roles.py -> messages.py -> parts.py, tools.py -> Example (example.py)

On the way, refusals.py turns away the files that would be misread, roles.py reads values such as
the system prompt and the history, sides.py joins a prompt to its answers, and images.py places the
images that a record names one by one.

A value is taken out of its record as it is read, so whatever remains is known to be unread.
unread.py counts those values, content.py judges which of them matter, and advice.py finds the flag
that would read one. kept.py reads the columns of --keep-column, and fields.py has the means by
which all of these look into a record.
"""
