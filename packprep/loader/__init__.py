"""From a built dataset to batches. Start at loader.py, which runs three steps for each batch:

    steps.py      chooses this rank's rows, by the run's order
    fetch.py      has them copied out of the shards, in this process or by workers
    assemble.py   adds labels, positions and padding, which gives the `PackedBatch` of batch.py

frameworks.py makes accelerate and DeepSpeed take the loader's steps. lightning.py serves Lightning.

Where a step is so many samples, they are chosen first and packed afterwards:

    sample_steps.py   divides each step among the ranks, in place of steps.py and fetch.py
    documents.py      finds a dataset's documents in its rows, and reads them
    samples.py        `pack_samples`, for samples in memory
    budget.py         decides which samples share a batch, for both

`packprep.ordering` says which row comes at which step. On top of that:

    state.py      resuming a saved run
    changes.py    what may differ when it resumes

What the rows come from:

    load.py       `load`, which opens a recipe's mix or one dataset
    dataset.py    `PackedArrowDataset`, as users hold it
    mix.py        `mix`, which joins datasets by weight
    rows.py       the rows behind both, and what is known of them
    shards.py     which shards are mapped into memory
    blanking.py   how excluded documents become padding

`read_rows` must work without torch, so rows.py and shards.py do not load it.
"""
