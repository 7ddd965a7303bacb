"""What a user must hear about a finished build: anything lost or read in a surprising way."""

from collections.abc import Iterator

from packprep.formats.manifest import DOCUMENTS
from packprep.formats.statistics import Statistics, list_reasons
from packprep.pipeline.accounting.ledger import Ledger
from packprep.pipeline.options import Options

# Reasons for dropping a record
BAD_RECORD = "bad record"
EMPTY = "empty"
TOO_LONG = "too long"
NO_TARGETS = "no targets"
IDENTICAL = "identical sides"
AFTER_CUT = " after truncation"

TYPED_CONTROLS = "control tokens typed in the content"


def notices(stats: Statistics, options: Options) -> Iterator[str]:
    documents, tokens = stats.documents, stats.tokens
    if documents.dropped:
        yield (
            f"{documents.dropped:,} of {documents.read:,} documents "
            f"({tokens.dropped:,} tokens) were dropped: {list_reasons(stats.drop_reasons)}. "
            f"{DOCUMENTS} lists each."
        )
    if documents.truncated:
        yield (
            f"{documents.truncated:,} of {documents.read:,} documents were truncated, "
            f"losing {tokens.truncated:,} tokens."
        )
    if needs_longer_rows(stats):
        keep = stats.seq_len_to_keep
        yield _length_advice(keep["99%"], keep["100%"], options)
    read = documents.read + stats.held_out
    for note, count in stats.notes.items():
        yield f"{count:,} of {read:,} documents: {note}.{_advice(note, options)}"
    if options.share_prefixes and not tokens.shared:
        yield "--share-prefixes found nothing to share: only tokens before a first target can be."
    if options.validation:
        yield from _validation_surprise(options.validation, stats.held_out, documents.packed)


def not_found(ids: list[str], listed: int) -> str:
    advice = " Ids come from the column `id`, or from --field id=COLUMN." * (len(ids) == listed)
    return f"--exclude: {len(ids):,} of {listed:,} ids are in no record ({_some(ids)}).{advice}"


def _some(ids: list[str]) -> str:
    return ", ".join(repr(name[:40]) for name in ids[:3]) + ", ..." * (len(ids) > 3)


def _validation_surprise(asked: str | int, held: int, rest: int) -> Iterator[str]:
    wanted = asked if isinstance(asked, int) else float(asked[:-1]) / 100 * (held + rest)
    # Chance alone moves a share's count by about its square root.
    if abs(held - wanted) > (0 if isinstance(asked, int) else 4 * wanted**0.5 + wanted / 10):
        yield (
            f"--validation {asked} held out {held:,} of {held + rest:,} documents, since those "
            "with the same prompt stay together."
        )


def why_no_rows(ledger: Ledger, options: Options) -> str:
    reasons, needed, advice = ledger.drop_reasons, ledger.needed_lengths, "Check the input."
    if _lost_to_length(reasons):
        advice = _length_advice(needed.percentile(99), needed.percentile(100), options)
    elif ledger.notes:
        advice = " ".join(f"{note[0].upper()}{note[1:]}." for note in ledger.notes)
    return f"Nothing to pack: every record was dropped ({list_reasons(reasons)}). {advice}"


def needs_longer_rows(stats: Statistics) -> bool:
    return bool(stats.documents.truncated) or _lost_to_length(stats.drop_reasons)


def _lost_to_length(reasons: dict[str, int]) -> bool:
    return any(reason == TOO_LONG or reason.endswith(AFTER_CUT) for reason in reasons)


def _length_advice(most: int, every: int, options: Options) -> str:
    if every <= options.seq_len and options.max_doc_len:
        return "Every document would fit whole without --max-doc-len."
    if every <= options.seq_len:
        return "An earlier build lost those tokens. To keep them, build from the original files."
    advice = f"--seq-len {most} would keep 99% of the documents whole, and --seq-len {every} 100%"
    if most == every:
        advice = f"--seq-len {every} would keep every document whole"
    return advice + (", without --max-doc-len." if options.max_doc_len else ".")


def _advice(note: str, options: Options) -> str:
    if note != TYPED_CONTROLS:
        return ""
    if options.special_tokens == "parse":
        return " They became control tokens."
    return " They stay plain text; --special-tokens parse would make them control tokens."
