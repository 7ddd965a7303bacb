"""--exclude: the ids that its file lists, and the records that they stand for.

A record that sifting drops keeps the hash of its content as its `detail`. So its copies can be
found, even by a later repacking that no longer has its tokens.
"""

import json
from dataclasses import dataclass, field

from packprep.errors import PackprepError
from packprep.formats.statistics import DUPLICATE, EXCLUDED
from packprep.pipeline.stages.encode.files import RecordTexts
from packprep.storage.paths import as_location


@dataclass
class Matches:
    """The records that an exclusion has met."""

    records: int = 0
    ids: list[str] = field(default_factory=list)
    contents: list[str] = field(default_factory=list)
    # The id of each that was dropped as a copy before, with its content if that is known
    earlier_copies: dict[str, str | None] = field(default_factory=dict)

    def add(self, texts: RecordTexts, indexes: list[int]) -> None:
        self.records += len(indexes)
        for index in indexes:
            name = ((texts.ids[index] if texts.ids else None) or "").strip()
            reason, content = texts.reasons[index], texts.details.get(index)
            self.ids.append(name)
            if content and reason == EXCLUDED:
                self.contents.append(content)
            elif reason == DUPLICATE:
                self.earlier_copies[name] = content

    def update(self, other: "Matches") -> None:
        self.records += other.records
        self.ids += other.ids
        self.contents += other.contents
        self.earlier_copies |= other.earlier_copies


def describe_content(content_hash: int) -> str:
    return f"content {content_hash:016x}"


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
