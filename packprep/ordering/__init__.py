"""Which row comes at which step of a run. It is all arithmetic: no token is read, and no torch.

The loader follows this order. A build asks it what a run has seen, and what a recipe's mix gives.
In steps of samples, a "row" here is a document. Ranks play no part: the loader divides each step.

    order.py        the whole story, with a worked example of a mix that resumes with other weights
    shuffle.py      the permutations that it uses
    quotas.py       from a mix's weights to its schedule
    shares.py       what a schedule takes of each source, phase by phase
    step_sizes.py   steps that keep their tokens when a phase brings longer rows
    saved.py        a loader's state, as it is written and read
    seen.py         which rows or documents a saved run has come past
"""
