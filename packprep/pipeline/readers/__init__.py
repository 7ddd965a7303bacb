"""Files to records. A new format is one Reader and one entry in READERS."""

from pathlib import Path

from packprep.errors import PackprepError
from packprep.pipeline.readers import dataset
from packprep.pipeline.readers.base import Reader, Unreadable
from packprep.pipeline.readers.json_array import JSON_ARRAY
from packprep.pipeline.readers.lines import JSON_LINES, TEXT_LINES, parse_json
from packprep.pipeline.readers.parquet import PARQUET
from packprep.pipeline.readers.streams import BOM, COMPRESSED_SUFFIXES, open_stream

READERS: dict[str, Reader] = {
    "jsonl": JSON_LINES,
    "json": JSON_ARRAY,
    "parquet": PARQUET,
    "text": TEXT_LINES,
    dataset.FORMAT: dataset.DATASET,
}
SUFFIXES = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".parquet": "parquet",
    ".txt": "text",
}


def format_by_name(path: Path) -> str | None:
    if path.suffix.lower() in COMPRESSED_SUFFIXES:
        path = path.with_suffix("")
    return SUFFIXES.get(path.suffix.lower())


def detect_format(path: str) -> str:
    named = format_by_name(Path(path))
    if named in ("text", "parquet"):
        return named
    with open_stream(path) as (stream, _):
        head = stream.read(1 << 16).removeprefix(BOM).lstrip()
        if head.startswith(b"PAR1"):
            return "parquet"
        if head.startswith(b"["):
            return (
                "jsonl" if _is_list_per_line(head + stream.read(1 << 22), named, path) else "json"
            )
    if named or head.startswith(b"{"):
        return "jsonl"
    raise PackprepError(
        f"{path}: not a format that packprep reads. Give files ending in {', '.join(SUFFIXES)}."
    )


def _is_list_per_line(head: bytes, named: str | None, path: str) -> bool:
    first, _, rest = head.partition(b"\n")
    if not rest.strip():
        return named is not None and ".json." not in Path(path).name.lower() + "."
    return not isinstance(parse_json(first), Unreadable)
