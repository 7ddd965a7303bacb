"""A `.txt` file holds a document on each line, unless its layout shows that it does not."""

import re
from collections import Counter
from itertools import chain, pairwise

from packprep.pipeline.inputs.source import Source
from packprep.pipeline.readers.streams import HEAD_BYTES, Stream

_SENTENCE_END = re.compile(r"[.!?…。！？؟।][\"'”’»)\]」]*$")
_SENTENCE_END_WITHIN = re.compile(r"[^\W\d][.!?؟।][\"'”’»)]* +\S|[。！？].")
_BLANK_LINES = re.compile(r"\n\s*\n")
# No one wraps text at a width outside these. A Chinese or Japanese character takes two columns.
_WIDTHS, _WIDTHS_IN_IDEOGRAPHS = range(20, 201), range(10, 201)
# Fewer lines or blocks than this show no layout.
_ENOUGH = 5
# This many small files are documents, and not the shards of a corpus.
_MANY_FILES = 10
# Of a corpus with more files, an even sample is looked at.
_MOST_FILES = 500


def doubt_about_lines(texts: list[Source], others: list[Source]) -> str | None:
    """Why the lines of these files may not be documents, and the choices."""
    choices = (
        "Pass --format files to make each file one document, --format paragraphs to end one at "
        "each blank line, or --format lines for one on each line."
    )
    if others:
        choices += " The flag holds for every input, so build the text files on their own."

    sample = texts[:: len(texts) // _MOST_FILES + 1]
    with_paragraphs = small = 0
    for source in sample:
        text = Stream(source.span()).head(HEAD_BYTES).decode(errors="replace")
        blocks = [block.split("\n") for block in _BLANK_LINES.split(text.strip())]
        # Double-spaced text has a blank line after every line.
        if _is_wrapped(blocks) or (len(blocks) > 1 and _is_wrapped([list(chain(*blocks))])):
            return f"{source.path} is wrapped text, whose lines end in mid-sentence. {choices}"
        longer = sum(len(block) > 1 for block in blocks)
        if longer >= max(_ENOUGH, len(blocks) / 3):
            return f"{source.path} has blocks of several lines, between blank lines. {choices}"
        with_paragraphs += len(blocks) >= 3
        small += source.bytes < HEAD_BYTES and sum(map(len, blocks)) > 1

    most = len(sample) / 2
    if with_paragraphs > max(most, 1) or (small > most and len(texts) >= _MANY_FILES):
        return (
            f"The {len(texts):,} text files, such as {texts[0].path}, look like a document each, "
            f"which its lines would cut into pieces. {choices}"
        )
    return None


def _is_wrapped(blocks: list[list[str]]) -> bool:
    """Whether many lines fill one width, and their sentence goes on in the next line."""
    pairs = [(line.rstrip(), after.strip()) for lines in blocks for line, after in pairwise(lines)]
    if len(pairs) < _ENOUGH:
        return False
    lengths = sorted(len(line) for line, _ in pairs)
    width = lengths[len(lengths) * 9 // 10]
    has_ideographs = any("。" in line for line, _ in pairs)
    if width not in (_WIDTHS_IN_IDEOGRAPHS if has_ideographs else _WIDTHS):
        return False
    unfinished = [(line, after) for line, after in pairs if not _SENTENCE_END.search(line)]

    # Prose, however it was wrapped. Lists of names or ids may fill a width, but have no sentences.
    # A capital starts a new sentence, unless the whole line is in capitals.
    run_on = sum(
        len(line) >= 0.75 * width and (after.isupper() or not after[:1].isupper())
        for line, after in unfinished
    )
    sentences = sum(bool(_SENTENCE_END_WITHIN.search(line)) for line, _ in pairs)
    if run_on >= 0.35 * len(pairs) and sentences >= 0.05 * len(pairs):
        return True

    # Any words that a program wrapped: the next one never fits. Lines made to a pattern are full
    # too, but they share their first word or their length.
    first_words = [after.partition(" ")[0] for _, after in unfinished]
    full = sum(
        " " in line and len(line) + 1 + len(word) > lengths[-1]
        for (line, _), word in zip(unfinished, first_words, strict=True)
    )
    most_alike = max([*Counter(first_words).values(), *Counter(lengths).values()])
    return full >= 0.75 * len(pairs) and most_alike < 0.6 * len(pairs)
