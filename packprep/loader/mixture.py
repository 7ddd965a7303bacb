"""Several datasets as one, by weight, with nothing rebuilt."""

import warnings
from collections.abc import Iterable, Iterator, Sequence

from packprep.errors import PackprepError, UsageError
from packprep.formats.columns import SHARED_PREFIXES
from packprep.loader.dataset import PackedDataset, source_of
from packprep.loader.mixed import MixedRows
from packprep.loader.source import RowSource
from packprep.loader.stored import StoredRows
from packprep.order.blend import UNITS, Blend
from packprep.order.weights import Weights, plan_blend

# Beyond these, a mix is probably not what its weights were meant to give.
_MANY_REPEATS, _FAR_OFF = 4, 0.05


def mix(
    datasets: Iterable[PackedDataset],
    weights: Weights,
    *,
    by: str = "rows",
    rows: int | None = None,
    allow_different_eos: bool = False,
) -> "Mixture":
    """Several `datasets` as one, which goes wherever a dataset goes. Print it to see its shares.

    Args:
        weights: Under [3, 1], the first dataset gives three parts in four. A schedule such as
            {0: [3, 1], 10**9: [1, 1]} changes them from that count of the run on.
        by: What the weights and a schedule count: rows, tokens or targets.
        rows: The length of an epoch. By default it is just enough to show every row of every
            dataset, or under a schedule, to do that within the last phase.
        allow_different_eos: Says that the model is meant to learn several ends of a document.
    """
    if isinstance(datasets, PackedDataset) or not (datasets := list(datasets)):
        raise UsageError("mix takes a list of one or more datasets.")
    if by not in UNITS:
        raise UsageError(f"by is {by!r}. Give one of {', '.join(map(repr, UNITS))}.")
    sources = [source_of(dataset, "mix") for dataset in datasets]
    _check_compatible(sources)
    if not allow_different_eos:
        _require_one_eos([dataset for source in sources for dataset in source.datasets])
    sizes = [own.row_size(by) for source in sources for own in source.datasets]
    blend = plan_blend([source.blend for source in sources], sizes, weights, by, rows)
    mixture = Mixture(datasets, blend)
    for surprise in mixture._surprises():
        warnings.warn(surprise, stacklevel=2)
    return mixture


class Mixture(PackedDataset):
    """What `mix` returns."""

    def __init__(self, datasets: list[PackedDataset], blend: Blend) -> None:
        self._datasets = datasets
        self._source = MixedRows([source_of(dataset, "mix") for dataset in datasets], blend)

    @property
    def repeats(self) -> list[float]:
        """How many times the first epoch passes over each dataset."""
        taken = self._source.blend.taken(len(self))
        return [rows / len(dataset) for dataset, rows in zip(self._datasets, taken, strict=True)]

    def __repr__(self) -> str:
        parts = (f"{d!r} x {n:.3g}" for d, n in zip(self._datasets, self.repeats, strict=True))
        return f"<mix of {len(self):,} rows: {', '.join(parts)}>"

    def __str__(self) -> str:
        blend = self._source.blend
        totals = ", ".join(f"{sum(self._amounts(unit)):,.0f} {unit}" for unit in UNITS)
        lines = [
            f"A mix by {blend.by}. An epoch has {totals}.",
            "source    rows  tokens targets repeats  dataset",
        ]
        for n, shares in enumerate(zip(*map(self._shares, UNITS), strict=True)):
            cells = "".join(f"{share:8.1%}" for share in shares)
            lines.append(f"{n:6}{cells}{self.repeats[n]:8.2f}  {_name(self._datasets[n])}")
        if len(blend.phases) > 1:
            lines += [
                f"From {phase.count:,} {blend.by} (row {phase.start:,}): {_listed(phase.shares)}"
                for phase in blend.phases
            ]
        return "\n".join(lines)

    def _amounts(self, unit: str) -> list[float]:
        sizes = [dataset.row_size(unit) for dataset in self._source.datasets]
        return self._source.blend.amounts(len(self), sizes)

    def _shares(self, unit: str) -> list[float]:
        amounts = self._amounts(unit)
        return [amount / (sum(amounts) or 1) for amount in amounts]

    def _surprises(self) -> Iterator[str]:
        blend, rows, tokens = self._source.blend, self._shares("rows"), self._shares("tokens")
        off = max(abs(a - b) for a, b in zip(rows, tokens, strict=True))
        if blend.by == "rows" and off > _FAR_OFF:
            yield (
                f"These datasets' rows differ in length, so shares of {_listed(rows)} in rows are "
                f'{_listed(tokens)} in tokens. To weigh tokens, pass by="tokens".'
            )
        for dataset, repeats in zip(self._datasets, self.repeats, strict=True):
            if repeats > _MANY_REPEATS:
                yield (
                    f"An epoch of this mix repeats {_name(dataset)} {repeats:,.1f} times. Unless "
                    "that is meant, lower its weight, or shorten the epoch with rows=."
                )
        if (last := blend.phases[-1]).start >= len(self):
            yield (
                f"The phase from {last.count:,} {blend.by} starts at row {last.start:,}, and an "
                f"epoch has {len(self):,}. Only a run of several epochs will reach it."
            )


def _name(dataset: PackedDataset) -> str:
    return str(getattr(dataset, "path", repr(dataset)))


def _listed(shares: Iterable[float]) -> str:
    return " / ".join(f"{share:.1%}" for share in shares)


def _check_compatible(sources: Sequence[RowSource]) -> None:
    vocabularies = {s.tokenizer.vocab_hash: s.tokenizer.name for s in sources if s.tokenizer}
    if len(vocabularies) > 1:
        raise PackprepError(
            f"These datasets have different tokenizers ({', '.join(vocabularies.values())}), so "
            "one id would mean different text. Build them all with the same --tokenizer."
        )
    processors = [source.layout.processor for source in sources if source.layout.processor]
    if any(processor != processors[0] for processor in processors):
        raise PackprepError(
            "These datasets' images were sized by different processors, so one batch cannot hold "
            "them. Build them all with the same --tokenizer and --processor-option."
        )
    if processors and any(SHARED_PREFIXES in source.layout.features for source in sources):
        raise PackprepError(
            "A batch cannot hold both images and shared prefixes. Repack the datasets that share "
            "prefixes without --share-prefixes."
        )
    if len({source.layout.align for source in sources}) > 1:
        raise PackprepError("These datasets are aligned differently. Build them with one --align.")
    if len({(source.layout.pairs, source.layout.labelled) for source in sources}) > 1:
        raise PackprepError(
            "Pairs, KTO-labelled rows and plain rows need different losses and cannot share a "
            "batch. Give each kind its own loader."
        )


def _require_one_eos(datasets: Sequence[StoredRows]) -> None:
    """Chats may differ from plain text, since a model is meant to end a turn in its own way."""
    for chats in (False, True):
        alike = [dataset for dataset in datasets if bool(dataset.manifest.template) == chats]
        ends = {d.tokenizer.eos_id: d.path for d in alike if d.tokenizer}
        ends.pop(None, None)
        if len(ends) > 1:
            listed = ", ".join(f"id {eos_id} in {path}" for eos_id, path in ends.items())
            raise PackprepError(
                f"These datasets end their documents with different EOS tokens ({listed}), so the "
                "model would learn ends that generation does not stop at. Build them all with the "
                "same --eos-token. If this is meant, pass allow_different_eos=True."
            )
