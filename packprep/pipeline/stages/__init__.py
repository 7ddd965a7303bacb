"""The stages of a build. Each has a function that drives it, and the tasks that do its work.

    chunks of input --encode--> tokens and lengths --select--> --pack--> rows --write--> shards

Start at run.py, which sets up a run for `build` and for `plan`.

    preflight                          chooses the tokenizer and template, and checks the inputs
    regroup, seen                      sort a built input's segments, and flag those a run has seen
    encode, chunk_writer, chunk_files  tokenize each chunk, and leave its working files
    chunk_reader, refit                give it batches: of records, or those of a build that stopped
    select, validation, cap            drop copies and excluded records, hold some out, and sample
    excluded                           reads the list of the records to exclude
    stop                               ends a build whose result would be wrong
    pack                               decides which segments share a row
    write, table                       write the shards and documents.parquet
"""
