"""A dataset's statistics in words."""

import math
from typing import Any

from packprep.cli.text import printable
from packprep.formats.manifest import Manifest
from packprep.pipeline.notices import list_reasons


def summary(folder: str, manifest: Manifest) -> str:
    stats = manifest.stats
    documents, tokens = stats["documents"], stats["tokens"]
    lines = [
        f"{folder}: {stats['rows']:,} rows of {stats['seq_len']:,} tokens, "
        f"{percent(stats['fill'])} full.",
        f"Packed {tokens['packed']:,} tokens from {documents['packed']:,} documents "
        f"({shapes(manifest)}); {documents['split']:,} split.",
    ]
    if documents["dropped"] or documents["truncated"]:
        reasons = f" ({list_reasons(stats['drop_reasons'])})" if documents["dropped"] else ""
        lines.append(
            f"Lost {tokens['dropped'] + tokens['truncated']:,} tokens: "
            f"{documents['truncated']:,} documents truncated, "
            f"{documents['dropped']:,} dropped{reasons}."
        )
    else:
        lines.append("Nothing was lost.")
    return "\n".join(map(printable, lines))


def report(manifest: Manifest) -> str:
    stats = manifest.stats
    documents, tokens = stats["documents"], stats["tokens"]
    per_row, lengths = stats["documents_per_row"], stats["document_lengths"]
    files = len(manifest.inputs)
    tokenizer = f"; tokenizer {manifest.tokenizer.name}" if manifest.tokenizer else ""
    facts = {
        "Input": f"{shapes(manifest)}, {files:,} file{'s' * (files != 1)}{tokenizer}",
        "Rows": f"{stats['rows']:,} of {stats['seq_len']:,} tokens, "
        f"by {manifest.options['strategy']}",
        "Fill": percent(stats["fill"]),
        "Lower bound": f"{stats['lower_bound_rows']:,} rows: {distance(stats)}",
        "Documents per row": f"mean {per_row['mean']:,.1f}, "
        f"min {per_row['min']:,}, max {per_row['max']:,}",
        "Document length": ", ".join(f"{name} {value:,.0f}" for name, value in lengths.items()),
        "Trained tokens": f"{tokens['targets']:,} "
        f"({percent(tokens['targets'] / tokens['packed'])} of packed)",
    }
    if manifest.align > 1:
        padding = tokens["alignment_padding"]
        facts["Alignment"] = (
            f"to {manifest.align}: {padding:,} tokens of padding "
            f"({percent(padding / (stats['rows'] * stats['seq_len']))} of all slots)"
        )
    ledger = [
        ("", "Documents", "Tokens"),
        ("Input", documents["read"], tokens["input"]),
        ("Packed", documents["packed"], tokens["packed"]),
        ("  of these, split", documents["split"], ""),
        ("Truncated", documents["truncated"], tokens["truncated"]),
        ("Dropped", documents["dropped"], tokens["dropped"]),
        *((f"  {reason}", count, "") for reason, count in stats["drop_reasons"].items()),
    ]
    slots = stats["rows"] * stats["seq_len"]
    padded = [
        ("Against padding", "Slots", "Ratio", "Compute saved"),
        *(
            (label, own["slots"], f"{own['slots'] / slots:.2f}x", percent(own["compute_saved"]))
            for label, own in (
                ("to seq-len", stats["padding"]["to_seq_len"]),
                ("to the longest of 8", stats["padding"]["to_longest_of_8"]),
            )
        ),
    ]
    lines = [f"{name:<19}{value}" for name, value in facts.items()]
    lines += ["", *table(ledger), "", *table(padded)]
    if stats["notes"]:
        lines += ["", *(f"{count:,} documents: {note}" for note, count in stats["notes"].items())]
    return "\n".join(map(printable, lines))


def comparison(forecast: dict[str, Any]) -> str:
    sample, plans = forecast["sample"], forecast["plans"]

    def count(value: int) -> str:
        return f"{'~' * bool(sample)}{value:,}"

    heads = ["Strategy", "Seq-len", "Rows", "Fill", "Tokens lost", "Lost"]
    rows = [[*heads, "Split", "Truncated", "Dropped", "Steps" * (plans[0]["steps"] is not None)]]
    for plan in plans:
        documents, tokens = plan["documents"], plan["tokens"]
        lost = tokens["truncated"] + tokens["dropped"]
        rows.append(
            [
                plan["strategy"],
                plan["seq_len"],
                count(plan["rows"]),
                "~" * bool(sample) + percent(plan["fill"]),
                count(lost),
                "~" * bool(sample) + share_of(lost, tokens["input"]),
                *(count(documents[fate]) for fate in ("split", "truncated", "dropped")),
                "" if plan["steps"] is None else count(plan["steps"]),
            ]
        )
    lines = [f"{count(documents['read'])} documents, {count(tokens['input'])} tokens."]
    if sample:
        lines.append(
            f"Estimates (~) from a sample of {sample['documents']:,} documents, "
            f"{share_of(sample['share'], 1)} of the input."
        )
    return "\n".join(
        [*lines, "", *table(rows), "", "Split, Truncated and Dropped count documents."]
    )


def share_of(part: float, whole: float) -> str:
    """Never shows a little as nothing."""
    return "<0.01%" if 0 < part < whole / 10_000 else percent(part / whole if whole else 0)


def distance(stats: dict[str, Any]) -> str:
    above = stats["rows"] - stats["lower_bound_rows"]
    return f"at most {above:,} row{'s' * (above != 1)} above optimal" if above else "optimal"


def percent(share: float) -> str:
    """Rounds down, so that only the whole is 100%."""
    return f"{math.floor(share * 10_000 + 1e-9) / 100:.2f}%"


def table(rows: list[Any]) -> list[str]:
    cells = [[cell if isinstance(cell, str) else f"{cell:,}" for cell in row] for row in rows]
    first, *others = (max(map(len, column)) for column in zip(*cells, strict=True))
    return [
        (row[0].ljust(first) + "".join(map(str.rjust, row[1:], (w + 3 for w in others)))).rstrip()
        for row in cells
    ]


def shapes(manifest: Manifest) -> str:
    return ", ".join(dict.fromkeys(entry["shape"] for entry in manifest.inputs if entry["shape"]))
