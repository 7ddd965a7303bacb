"""Numbers as people read them."""

import math
from typing import Any


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def percent(share: float) -> str:
    """Rounds down, so that only the whole is 100%."""
    return f"{math.floor(share * 10_000 + 1e-9) / 100:.2f}%"


def share_of(part: float, whole: float) -> str:
    """Never shows a little as nothing."""
    return "<0.01%" if 0 < part < whole / 10_000 else percent(part / whole if whole else 0)


def table(rows: list[Any]) -> list[str]:
    cells = [[cell if isinstance(cell, str) else f"{cell:,}" for cell in row] for row in rows]
    first, *others = (max(map(len, column)) for column in zip(*cells, strict=True))
    return [
        (row[0].ljust(first) + "".join(map(str.rjust, row[1:], (w + 3 for w in others)))).rstrip()
        for row in cells
    ]
