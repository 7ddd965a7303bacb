"""Which row comes at which step of a run: pure functions of a seed and a position.

    weights     what a user asks of a mix       -> a blend
    blend       a position of the mix           -> a dataset, and its how-manyth row
    shuffle     a dataset's how-manyth row      -> a stored row
    run         a step                          -> positions, through every change of the run
    saved       a run, and its `exclusions`    <-> what a checkpoint holds
    state       a saved run, and a new loader   -> the run as it goes on

Nothing here reads a file or imports torch.
"""
