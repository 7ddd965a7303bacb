"""A forecast in words."""

from collections.abc import Iterator
from typing import Any

from packprep.cli.figures import counted, percent, share_of, table
from packprep.pipeline.forecast.comparison import Comparison


def comparison(forecast: Comparison) -> str:
    sample, plans = forecast.sample, forecast.plans
    about = "~" if sample else ""

    def count(value: int, margin: int | None = None) -> str:
        return f"{about}{value:,}" + ("" if margin is None else f" ± {margin:,}")

    heads = ["Strategy", "Seq-len", "Rows", "Fill", "Tokens lost", "Lost"]
    rows: list[Any] = [
        [*heads, "Split", "Truncated", "Dropped", "Steps" * (plans[0].steps is not None)]
    ]
    for plan in plans:
        documents, tokens, margins = plan.documents, plan.tokens, plan.margins
        lost = tokens.truncated + tokens.dropped
        rows.append(
            [
                plan.strategy,
                plan.seq_len,
                count(plan.rows, margins.rows if margins else None),
                about + percent(plan.fill),
                count(lost, margins.lost_tokens if margins and lost else None),
                about + share_of(lost, tokens.input),
                *map(count, (documents.split, documents.truncated, documents.dropped)),
                "" if plan.steps is None else count(plan.steps),
            ]
        )
    first = plans[0]
    given = count(first.tokens.input, first.margins.input_tokens if first.margins else None)
    lines = [f"{about}{counted(first.documents.read, 'document')}, {given} tokens."]
    if sample:
        lines.append(
            f"Estimates (~) from a sample of {sample.documents:,} documents, "
            f"{share_of(sample.share, 1)} of the input. The ranges (±) are for 95% confidence."
        )
    lines += ["", *table(rows), "", "Split, Truncated and Dropped count documents."]
    return "\n".join([*lines, *_advice(forecast, about)])


def _advice(forecast: Comparison, about: str) -> Iterator[str]:
    if held_out := forecast.plans[0].held_out:
        yield f"Another {about}{held_out:,} would be held out for validation."
    if copies := forecast.duplicates:
        yield f"Exact copies: {counted(copies, 'document')}. --drop-duplicates leaves them out."
    for shared in forecast.with_shared_prefixes:
        plain = next(plan for plan in forecast.plans if plan.seq_len == shared.seq_len)
        saved, more = shared.tokens.shared, shared.documents.packed - plain.documents.packed
        if saved:
            yield (
                f"At {shared.seq_len:,}, --share-prefixes would save "
                f"{about}{share_of(saved, saved + shared.tokens.packed)} of the tokens: "
                f"{about}{counted(shared.rows, 'row')}"
                + f", with {about}{more:,} more of the documents" * (more > 0)
                + "."
            )
