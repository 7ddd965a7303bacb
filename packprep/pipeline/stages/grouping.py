"""Runs the plan stage, dividing a corpus that is too large to pack at once."""

from collections.abc import Iterator
from dataclasses import replace

from packprep.pipeline.options import Options
from packprep.pipeline.progress.observer import Advance
from packprep.pipeline.runtime.pool import Pool
from packprep.pipeline.runtime.sizes import Sizes
from packprep.pipeline.runtime.tasks import Executor, Receipt
from packprep.pipeline.stages.chunk import Chunk
from packprep.pipeline.stages.plan import Plan, share
from packprep.storage.paths import Location, Url


def plan_all(
    chunks: list[Chunk],
    options: Options,
    *,
    sides: int,
    sizes: Sizes,
    work: Location,
    executor: Executor,
    advance: Advance,
) -> tuple[list[Plan], list[Receipt]]:
    """The plans in the order of their rows, and their receipts."""
    blocks: list[list[Plan]] = []
    for block in _blocks([entry for entry in chunks if entry.segments], options, sizes):
        groups = -(-sum(entry.segments for entry in block) // sizes.group_segments)
        first = Plan(
            block=block,
            group=0,
            groups=groups,
            seed=_next_seed(blocks[-1][-1].seed) if blocks else options.seed,
            sides=sides,
            options=options,
            scattered=isinstance(work, Url),
        )
        blocks.append([first])
        for group in range(1, groups):
            blocks[-1].append(replace(first, group=group, seed=_next_seed(blocks[-1][-1].seed)))
    plans = [plan for block in blocks for plan in block]
    if len(plans) == 1:  # It runs here, where the kernels are already loaded.
        executor = Pool(0)
    receipts = dict(zip(_names(plans), executor.map(plans, work, advance), strict=True))

    lasts = []
    for own in blocks:
        handed_on = [(name, receipts[name]["handed_on"]) for name in _names(own)]
        if any(count for _, count in handed_on):
            own.append(replace(own[0], groups=1, leftovers=tuple(handed_on)))
            lasts.append(own[-1])
    receipts |= zip(_names(lasts), executor.map(lasts, work, advance), strict=True)
    plans = [plan for block in blocks for plan in block]
    return plans, [receipts[name] for name in _names(plans)]


def _blocks(chunks: list[Chunk], options: Options, sizes: Sizes) -> Iterator[tuple[Chunk, ...]]:
    """A block is a bounded number of chunks, spread evenly over the corpus."""
    count = -(-len(chunks) // sizes.block_chunks)
    for index in range(count):
        if options.strategy == "sequential":
            yield tuple(chunks[slice(*share(len(chunks), index, count))])
        else:
            yield tuple(chunks[index::count])


def _next_seed(seed: int) -> int:
    return (seed + 0x9E3779B97F4A7C15) % 2**63


def _names(plans: list[Plan]) -> list[str]:
    return [plan.name for plan in plans]
