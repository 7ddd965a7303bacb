"""What the commands share: the argument for a dataset, and text and numbers as people read them."""

import math
import re
from argparse import ArgumentParser
from collections.abc import Sequence
from importlib.util import find_spec

from packprep.errors import PackprepError
from packprep.formats.manifest import Manifest
from packprep.formats.statistics import ImageCounts, Statistics, TokenCounts

# These are control characters, line separators, direction overrides and surrogates.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

MODEL_DTYPES = ("float32", "bfloat16", "float16")

TableRow = Sequence[str | int]


def add_dataset_argument(parser: ArgumentParser) -> None:
    """Declares the argument of a command that reads a built dataset."""
    parser.add_argument("dataset", metavar="OUT", help="a built dataset's folder or URL")


def require_transformers(command: str) -> None:
    """Stops a command that runs a model, if the packages for that are not installed."""
    if not (find_spec("torch") and find_spec("transformers")):
        raise PackprepError(
            f"{command} needs two more packages. Run: pip install torch transformers"
        )


def printable(text: str, keep: str = "") -> str:
    """Escapes the characters with which users' text could act on a terminal, except `keep`."""
    return _UNPRINTABLE.sub(lambda match: match[0] if match[0] in keep else escape(match[0]), text)


def escape(character: str) -> str:
    """The character as Python writes it in ASCII, without the quotes."""
    return ascii(character)[1:-1]


def counted(number: int, noun: str) -> str:
    """A number with its noun, such as "1 row" or "2,048 rows"."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def percent(share: float) -> str:
    """A share with two decimals. It is rounded down, so that only the whole is 100%."""
    return f"{math.floor(share * 10_000 + 1e-9) / 100:.2f}%"


def share_of(part: float, whole: float) -> str:
    """A percentage that never shows a little as nothing."""
    if 0 < part < whole / 10_000:
        return "<0.01%"
    return percent(part / whole if whole else 0)


def table_lines(rows: Sequence[TableRow]) -> list[str]:
    """Lays out a table, with the first column on the left and the others on the right."""
    texts = [[cell if isinstance(cell, str) else f"{cell:,}" for cell in row] for row in rows]
    label_width, *widths = (max(map(len, column)) for column in zip(*texts, strict=True))
    lines = []
    for label, *cells in texts:
        justified = map(str.rjust, cells, widths)
        lines.append("   ".join([label.ljust(label_width), *justified]).rstrip())
    return lines


def describe_shapes(manifest: Manifest) -> str:
    """The shapes of the input's records, each once."""
    return ", ".join(dict.fromkeys(entry.shape for entry in manifest.inputs if entry.shape))


def describe_optimality(stats: Statistics) -> str:
    """How far the packing may be from the best possible one."""
    extra_rows = stats.rows - stats.lower_bound_rows
    return f"at most {counted(extra_rows, 'row')} above optimal" if extra_rows else "optimal"


def describe_shared_tokens(tokens: TokenCounts) -> str:
    """What shared prefixes save, such as "1,200 tokens (12.00%)"."""
    return f"{tokens.shared:,} tokens ({share_of(tokens.shared, tokens.packed + tokens.shared)})"


def describe_images(images: ImageCounts, packed_tokens: int) -> str:
    """What images take, such as "3 images of 1.2 MB: 768 tokens (40.00% of packed)"."""
    uses = f", shown {images.uses:,} times" if images.uses != images.files else ""
    return (
        f"{counted(images.files, 'image')} of {images.bytes / 1e6:,.1f} MB{uses}: "
        f"{images.tokens:,} tokens ({share_of(images.tokens, packed_tokens)} of packed)"
    )


def describe_unread(stats: Statistics, most: int) -> str:
    """The commonest columns that were not read, such as "url, messages.name (in 3 records)"."""
    names = [
        name if count >= stats.documents.read else f"{name} (in {counted(count, 'record')})"
        for name, count in sorted(stats.unread.items(), key=lambda entry: -entry[1])
    ]
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
