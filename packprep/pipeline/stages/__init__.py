"""The stages of a build. Each package has a stage's tasks, their receipts and their files.

    chunks of input --encode--> tokens and lengths --pack--> rows --write--> shards

`run` drives them, for a build and for a forecast.
"""
