"""`packprep score`: copies a dataset, with a model's log-probability of each target as a column.

The column has a float32 for each token, in step with `labels`, and 0 where there is no target. Loss
weights do not enter it. The copy has other shards, so the original's loader states do not fit.

Start with `run`, which claims, resumes and publishes the new dataset with the parts of a build.

    model    loads the model, makes sure that it suits the data, and identifies it
    tasks    score some rows, write a shard with its scores, or copy another file
    ranks    divides the tasks among the processes that torchrun started
"""
