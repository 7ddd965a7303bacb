"""A dataset's statistics in words."""

from typing import TYPE_CHECKING, Any

from packprep.cli.figures import counted, percent, share_of, table
from packprep.cli.text import printable
from packprep.formats.manifest import Manifest
from packprep.formats.statistics import Statistics, list_reasons, tells_of_loss

if TYPE_CHECKING:
    from packprep.pipeline.forecast.comparison import Comparison


def summary(folder: str, manifest: Manifest, anything_left_out: bool = False) -> str:
    stats = manifest.stats
    documents, tokens = stats.documents, stats.tokens
    lines = [
        f"{folder}: {counted(stats.rows, 'row')} of {stats.seq_len:,} tokens, "
        f"{percent(stats.fill)} full.",
        f"Packed {tokens.packed:,} tokens from {counted(documents.packed, 'document')} "
        f"({shapes(manifest)}); {documents.split:,} split.",
    ]
    if documents.dropped or documents.truncated:
        reasons = f" ({list_reasons(stats.drop_reasons)})" if documents.dropped else ""
        lines.append(
            f"Lost {tokens.dropped + tokens.truncated:,} tokens: "
            f"{counted(documents.truncated, 'document')} truncated, "
            f"{documents.dropped:,} dropped{reasons}."
        )
    elif not (stats.unread or any(map(tells_of_loss, stats.notes)) or anything_left_out):
        lines.append("Nothing was lost.")
    else:
        lines.append("No document was dropped or truncated.")
    if stats.unread:
        lines.append(f"Not read: {unread(stats)}.")
    return "\n".join(map(printable, lines))


def report(manifest: Manifest) -> str:
    stats = manifest.stats
    documents, tokens = stats.documents, stats.tokens
    per_row, lengths = stats.documents_per_row, stats.document_lengths
    slots = stats.rows * stats.seq_len
    tokenizer = f"; tokenizer {manifest.tokenizer.name}" if manifest.tokenizer else ""
    facts = {
        "Input": f"{shapes(manifest)}, {counted(len(manifest.inputs), 'file')}{tokenizer}",
        "Rows": f"{stats.rows:,} of {stats.seq_len:,} tokens, by {manifest.options['strategy']}",
        "Fill": percent(stats.fill),
        "Lower bound": f"{counted(stats.lower_bound_rows, 'row')}: {distance(stats)}",
        "Documents per row": f"mean {per_row.mean:,.1f}, min {per_row.min:,}, max {per_row.max:,}",
        "Document length": ", ".join(f"{name} {value:,.0f}" for name, value in lengths.items()),
        "Trained tokens": f"{tokens.targets:,} "
        f"({percent(tokens.targets / tokens.packed)} of packed)",
    }
    if manifest.align > 1:
        padding = tokens.alignment_padding
        facts["Alignment"] = (
            f"to {manifest.align}: {padding:,} tokens of padding "
            f"({percent(padding / slots)} of all slots)"
        )
    if kept := manifest.kept_columns:
        facts["Kept columns"] = ", ".join(f"{c.name} ({c.dtype} per {c.per})" for c in kept)
    if stats.unread:
        facts["Not read"] = unread(stats, len(stats.unread))
    ledger = [
        ("", "Documents", "Tokens"),
        ("Input", documents.read, tokens.input),
        ("Packed", documents.packed, tokens.packed),
        ("  of these, split", documents.split, ""),
        ("Truncated", documents.truncated, tokens.truncated),
        ("Dropped", documents.dropped, tokens.dropped),
        *((f"  {reason}", count, "") for reason, count in stats.drop_reasons.items()),
    ]
    padded = [
        ("Against padding", "Slots", "Ratio", "Compute saved"),
        *(
            (label, own.slots, f"{own.slots / slots:.2f}x", percent(own.compute_saved))
            for label, own in (
                ("to seq-len", stats.padding["to_seq_len"]),
                ("to the longest of 8", stats.padding["to_longest_of_8"]),
            )
        ),
    ]
    lines = [f"{name:<19}{value}" for name, value in facts.items()]
    lines += ["", *table(ledger), "", *table(padded)]
    if stats.notes:
        lines += ["", *(f"{counted(n, 'document')}: {note}" for note, n in stats.notes.items())]
    return "\n".join(map(printable, lines))


def comparison(forecast: "Comparison") -> str:
    sample, plans = forecast.sample, forecast.plans
    about = "~" if sample else ""

    def count(value: int) -> str:
        return f"{about}{value:,}"

    heads = ["Strategy", "Seq-len", "Rows", "Fill", "Tokens lost", "Lost"]
    rows: list[Any] = [
        [*heads, "Split", "Truncated", "Dropped", "Steps" * (plans[0].steps is not None)]
    ]
    for plan in plans:
        documents, tokens = plan.documents, plan.tokens
        lost = tokens.truncated + tokens.dropped
        rows.append(
            [
                plan.strategy,
                plan.seq_len,
                count(plan.rows),
                about + percent(plan.fill),
                count(lost),
                about + share_of(lost, tokens.input),
                *map(count, (documents.split, documents.truncated, documents.dropped)),
                "" if plan.steps is None else count(plan.steps),
            ]
        )
    read, given = plans[0].documents.read, plans[0].tokens.input
    lines = [f"{about}{counted(read, 'document')}, {count(given)} tokens."]
    if sample:
        lines.append(
            f"Estimates (~) from a sample of {sample.documents:,} documents, "
            f"{share_of(sample.share, 1)} of the input."
        )
    return "\n".join(
        [*lines, "", *table(rows), "", "Split, Truncated and Dropped count documents."]
    )


def unread(stats: Statistics, most: int = 8) -> str:
    """url, date, messages.name (in 3 records)"""
    listed = [
        name if count >= stats.documents.read else f"{name} (in {counted(count, 'record')})"
        for name, count in sorted(stats.unread.items(), key=lambda entry: -entry[1])
    ]
    more = f" and {len(listed) - most:,} more" * (len(listed) > most)
    return ", ".join(listed[:most]) + more


def distance(stats: Statistics) -> str:
    above = stats.rows - stats.lower_bound_rows
    return f"at most {counted(above, 'row')} above optimal" if above else "optimal"


def shapes(manifest: Manifest) -> str:
    return ", ".join(dict.fromkeys(entry.shape for entry in manifest.inputs if entry.shape))
