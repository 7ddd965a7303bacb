"""From what the user gave to an ordered list of sources, and from those to chunks of work."""

from packprep.pipeline.inputs.chunks import make_chunks
from packprep.pipeline.inputs.examine import SKIP_HINT, dataset_kind, inspect_inputs
from packprep.pipeline.inputs.find import changed_input, find_inputs
from packprep.pipeline.inputs.source import Found, Part, Source

__all__ = [
    "SKIP_HINT",
    "Found",
    "Part",
    "Source",
    "changed_input",
    "dataset_kind",
    "find_inputs",
    "inspect_inputs",
    "make_chunks",
]
