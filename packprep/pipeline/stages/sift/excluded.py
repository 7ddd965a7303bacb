"""The file of --exclude."""

import json

from packprep.errors import PackprepError
from packprep.storage.paths import as_location


def read_excluded(path: str | None) -> list[str]:
    """Its ids, each once, in order."""
    if path is None:
        return []
    try:
        data = as_location(path).read_bytes()
        lines = data.decode(json.detect_encoding(data)).replace("\r", "\n").split("\n")
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise PackprepError(
            f"{path}: {cause}. Give --exclude a UTF-8 file with an id on each line."
        ) from error
    return sorted({line.strip() for line in lines} - {""})
