"""Pack: decide from lengths alone which segments share a row.

A corpus that is too large to pack at once is divided into blocks of chunks, and each block into
groups of segments. The emptiest rows of a block's groups are then packed again, together.
"""

from collections.abc import Iterator
from dataclasses import replace

from packprep.binpack.bounds import lower_bound
from packprep.formats.columns import Column
from packprep.pipeline.accounting.ledger import Ledger, RowLedger
from packprep.pipeline.options import Options
from packprep.pipeline.progress.observer import Advance
from packprep.pipeline.runtime.pool import Pool
from packprep.pipeline.runtime.tasks import Runtime
from packprep.pipeline.stages.encode.files import Chunk
from packprep.pipeline.stages.pack.task import Pack, PackReceipt, share

# The tasks in the order of their rows, with their receipts
Packed = list[tuple[Pack, PackReceipt]]


def pack_all(
    runtime: Runtime, chunks: list[Chunk], options: Options, columns: list[Column], advance: Advance
) -> Packed:
    blocks: list[list[Pack]] = []
    seed = options.seed
    for block in _blocks([chunk for chunk in chunks if chunk.segments], options, runtime):
        # Eight marks take the memory of a segment.
        load = max(sum(chunk.segments for chunk in block), sum(c.marks for c in block) // 8)
        groups = -(-load // runtime.sizes.group_segments)
        blocks.append([])
        for group in range(groups):
            blocks[-1].append(Pack(block, group, groups, seed, options, columns))
            seed = (seed + 0x9E3779B97F4A7C15) % 2**63
    tasks = [task for block in blocks for task in block]
    if len(tasks) == 1:  # It runs here, where the kernels are already loaded.
        runtime = replace(runtime, executor=Pool(0))
    receipts = {t.name: r for t, r in zip(tasks, runtime.map(tasks, advance), strict=True)}

    lasts = []
    for own in blocks:
        handed_on = [(task.name, receipts[task.name].handed_on) for task in own]
        if any(count for _, count in handed_on):
            own.append(replace(own[0], groups=1, leftovers=tuple(handed_on)))
            lasts.append(own[-1])
    receipts |= {t.name: r for t, r in zip(lasts, runtime.map(lasts, advance), strict=True)}
    return [(task, receipts[task.name]) for block in blocks for task in block]


def _blocks(chunks: list[Chunk], options: Options, runtime: Runtime) -> Iterator[tuple[Chunk, ...]]:
    """A block is a bounded number of chunks, spread evenly over the corpus."""
    count = -(-len(chunks) // runtime.sizes.block_chunks)
    for index in range(count):
        if options.strategy == "sequential":
            yield tuple(chunks[slice(*share(len(chunks), index, count))])
        else:
            yield tuple(chunks[index::count])


def row_ledger(packed: Packed) -> RowLedger:
    total = RowLedger()
    for _, receipt in packed:
        total.update(receipt.ledger)
    return total


def fewest_rows(packed: Packed, ledger: Ledger, options: Options) -> int:
    """A number of rows that no packing of these items can beat."""
    if len(packed) == 1 and packed[0][1].lower_bound:
        return packed[0][1].lower_bound
    # The groups' bounds do not add up to a proof: packing across groups could beat their sum.
    sizes, counts = ledger.item_lengths.arrays()
    capacity = options.seq_len // options.align
    if options.strategy == "concat":
        return -(-int(sizes @ counts) // capacity)
    most = options.max_docs_per_row
    if most and options.share_prefixes:  # A chat's turns are several items, and may count as one.
        documents = int(ledger.kept_lengths.arrays()[1].sum())
        return max(int(lower_bound(sizes, counts, capacity)), -(-documents // most))
    return int(lower_bound(sizes, counts, capacity, most))
