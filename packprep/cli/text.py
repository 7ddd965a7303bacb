"""Keeps users' text from acting on a terminal."""

import re

# Control characters, direction overrides, line separators and surrogates
_ACTIVE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, keep: str = "") -> str:
    return _ACTIVE.sub(lambda m: m[0] if m[0] in keep else ascii(m[0])[1:-1], text)
