"""A dataset's statistics in words."""

from typing import Any

from packprep.cli.figures import counted, percent, share_of, table
from packprep.cli.text import printable
from packprep.formats.manifest import VALIDATION, Manifest
from packprep.formats.statistics import (
    DUPLICATE,
    EXCLUDED,
    Spread,
    Statistics,
    TokenCounts,
    list_reasons,
)


def summary(folder: str, manifest: Manifest, anything_left_out: bool = False) -> str:
    stats = manifest.stats
    documents, tokens = stats.documents, stats.tokens
    lines = [
        f"{folder}: {counted(stats.rows, 'row')} of {stats.seq_len:,} tokens, "
        f"{percent(stats.fill)} full.",
        f"Packed {tokens.packed:,} tokens from {counted(documents.packed, 'document')} "
        f"({shapes(manifest)}); {documents.split:,} split{_split_share(stats)}.",
    ]
    if tokens.shared:
        lines.append(f"Shared prefixes saved {_saved(tokens)}.")
    if stats.images:
        lines.append(f"Stored {images(stats)}.")
    if stats.held_out:
        lines.append(
            f"Held out {counted(stats.held_out, 'document')}, in {folder.rstrip('/')}/{VALIDATION}."
        )
    if documents.dropped or documents.truncated:
        reasons = f" ({list_reasons(stats.drop_reasons)})" if documents.dropped else ""
        verb = "Left out" if _all_on_purpose(stats) else "Lost"
        lines.append(
            f"{verb} {tokens.dropped + tokens.truncated:,} tokens: "
            f"{counted(documents.truncated, 'document')} truncated, "
            f"{documents.dropped:,} dropped{reasons}."
        )
    elif not (stats.unread or stats.notes or anything_left_out):
        lines.append("Nothing was lost.")
    else:
        lines.append("No document was dropped or truncated.")
    if stats.unread:
        lines.append(f"Not read: {unread(stats)}.")
    return "\n".join(map(printable, lines))


def report(manifest: Manifest) -> str:
    stats = manifest.stats
    documents, tokens = stats.documents, stats.tokens
    lengths = stats.document_lengths
    slots = stats.rows * stats.seq_len
    tokenizer = f"; tokenizer {manifest.tokenizer.name}" if manifest.tokenizer else ""
    facts = {
        "Input": f"{shapes(manifest)}, {counted(len(manifest.inputs), 'file')}{tokenizer}",
        "Rows": f"{stats.rows:,} of {stats.seq_len:,} tokens, by {manifest.options['strategy']}",
        "Fill": percent(stats.fill),
        "Lower bound": f"{counted(stats.lower_bound_rows, 'row')}: {distance(stats)}",
        "Documents per row": _spread(stats.documents_per_row),
        "Segments per row": _spread(stats.segments_per_row),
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
    if tokens.shared:
        facts["Shared prefixes"] = f"save {_saved(tokens)}"
    if stats.images:
        facts["Images"] = images(stats)
    if stats.held_out:
        facts["Held out"] = f"{counted(stats.held_out, 'document')}, which are not counted here"
    if stats.ids_not_found:
        facts["Not found"] = f"{stats.ids_not_found:,} of the ids to exclude"
    if kept := manifest.kept_columns:
        facts["Kept columns"] = ", ".join(f"{c.name} ({c.dtype} per {c.per})" for c in kept)
    if stats.unread:
        facts["Not read"] = unread(stats, len(stats.unread))
    ledger = [
        ("", "Documents", "Tokens"),
        ("Input", documents.read, tokens.input),
        ("Packed", documents.packed, tokens.packed),
        ("  of these, split", documents.split, _known(tokens.in_split_documents)),
        *[("Shared", "", tokens.shared)] * bool(tokens.shared),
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
    for rows in (ledger, _inputs(stats), padded, _against_concat(stats)):
        lines += ["", *table(rows)] if rows else []
    if stats.notes:
        lines += ["", *(f"{counted(n, 'document')}: {note}" for note, n in stats.notes.items())]
    return "\n".join(map(printable, lines))


def _inputs(stats: Statistics) -> list[Any]:
    heads = (
        "Input",
        "Documents",
        "Tokens",
        "Share",
        "Tokens lost",
        "Split",
        "Truncated",
        "Dropped",
    )
    rows = [
        (
            printable(own.name),
            own.documents.read,
            own.tokens,
            share_of(own.tokens, stats.tokens.input),
            own.lost_tokens,
            own.documents.split,
            own.documents.truncated,
            own.documents.dropped,
        )
        for own in stats.inputs
    ]
    return [heads, *rows] if len(rows) > 1 else []


def _against_concat(stats: Statistics) -> list[Any]:
    if not (concat := stats.concat):
        return []
    ours = (stats.rows, stats.documents.split, stats.tokens.in_split_documents or 0)
    theirs = (concat.rows, concat.split_documents, concat.tokens_in_split_documents)
    return [
        ("Against concat", "Rows", "Split documents", "Tokens in them"),
        *(
            (name, rows, split, share_of(tokens, stats.tokens.packed))
            for name, (rows, split, tokens) in (
                ("this dataset", ours),
                ("concat, expected", theirs),
            )
        ),
    ]


def _spread(spread: Spread) -> str:
    return f"mean {spread.mean:,.1f}, min {spread.min:,}, max {spread.max:,}"


def _known(count: int | None) -> int | str:
    return "" if count is None else count


def _split_share(stats: Statistics) -> str:
    tokens = stats.tokens.in_split_documents
    return f", with {share_of(tokens, stats.tokens.packed)} of the tokens" if tokens else ""


def _all_on_purpose(stats: Statistics) -> bool:
    return not stats.documents.truncated and stats.drop_reasons.keys() <= {DUPLICATE, EXCLUDED}


def _saved(tokens: TokenCounts) -> str:
    return f"{tokens.shared:,} tokens ({share_of(tokens.shared, tokens.packed + tokens.shared)})"


def images(stats: Statistics) -> str:
    own = stats.images
    assert own
    uses = f", shown {own.uses:,} times" * (own.uses != own.files)
    return (
        f"{counted(own.files, 'image')} of {own.bytes / 1e6:,.1f} MB{uses}: "
        f"{own.tokens:,} tokens ({share_of(own.tokens, stats.tokens.packed)} of packed)"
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
