"""The text of a URL: its query, whether it is safe to store, and what only looks like one."""

import os
import re
from urllib.parse import parse_qsl

from packprep.errors import UsageError

_PASSWORD = re.compile(r"[^/]*://[^/]*:.*@")
# Any other key of a query may hold a signature or a token.
_HARMLESS_KEYS = {"download", "dl", "raw", "inline", "ref", "ref_type", "version", "versionid"}
_CHAINED = re.compile(r"\w*cache::|\S*::\w+://")
# As pathlib leaves a URL
_ONE_SLASH = re.compile(r"[a-z][a-z0-9]+:/[^/]")


def is_web(text: str) -> bool:
    return text.startswith(("http://", "https://"))


def split_query(text: str) -> tuple[str, str]:
    """("https://host/a.csv", "?dl=1"). Off the web, a question mark is a wildcard."""
    path, mark, query = text.partition("?")
    return (path, mark + query) if is_web(text) else (text, "")


def refuse_secrets(url: str) -> None:
    query = url.partition("?")[2]
    keys = {key.lower() for key, _ in parse_qsl(query, keep_blank_values=True)}
    if _PASSWORD.match(url) or ("=" in query and not (is_web(url) and keys <= _HARMLESS_KEYS)):
        raise UsageError(
            "A URL may hold a password or a signed query, which would be stored in the manifest. "
            "Give the plain URL, and the credentials through the environment. An input can also "
            "be piped in: curl -fL URL | packprep build - ..."
        )


def refuse_lookalikes(text: str) -> None:
    """They would be taken for local paths. No message repeats them, since they may hold secrets."""
    if _CHAINED.match(text):
        fault = "packprep does not open chained URLs. Give only what follows the last ::"
    elif _ONE_SLASH.match(text):
        fault = f"A URL starts with {text.partition(':')[0]}://, and a Path loses a slash. Mend it."
    else:
        return
    if not os.path.exists(text):  # noqa: PTH110
        raise UsageError(fault)
