"""What a file's name suggests that it holds."""

from packprep.pipeline.readers import compression
from packprep.storage.urls import split_query

_PROSE = "md markdown mdx rst adoc org tex html htm xml"
_BY_FORMAT = {
    "jsonl": "jsonl ndjson jsonlines ldjson",
    "json": "json",
    "csv": "csv",
    "tsv": "tsv tab",
    "parquet": "parquet pq",
    "arrow": "arrow arrows feather ipc",
    "lines": "txt text",
    "files": f"{_PROSE} css scss py pyi pyx c h cc cpp cxx hh "
    "hpp cu cuh rs go java kt scala cs fs swift m mm js jsx mjs ts tsx vue svelte rb php pl pm "
    "lua r jl hs ml ex exs erl clj lisp el scm dart zig nim f f90 asm s v sv vhd sol lean sql sh "
    "bash zsh ps1 bat cmake proto toml yaml yml ini",
}
_FORMATS = {ending: name for name, endings in _BY_FORMAT.items() for ending in endings.split()}
TEXT_FORMATS = ("lines", "paragraphs", "files")


def is_compressed_name(name: str) -> bool:
    return split_query(name)[0].lower().endswith(compression.SUFFIXES)


def plain_name(name: str) -> str:
    """Without the ending of its compression, or a query."""
    name = split_query(name)[0]
    return name.rpartition(".")[0] if is_compressed_name(name) else name


def ending_of(name: str) -> str:
    """In lower case, without the dot. Empty if it has none."""
    _, dot, ending = plain_name(name).rpartition("/")[2].rpartition(".")
    return ending.lower() if dot else ""


def format_by_name(name: str) -> str | None:
    return _FORMATS.get(ending_of(name))


def is_prose(name: str) -> bool:
    return ending_of(name) in _PROSE.split()


def is_code(name: str) -> bool:
    return format_by_name(name) == "files" and not is_prose(name)
