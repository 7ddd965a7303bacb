"""Files to records. A new format is one Reader, one entry in READERS, and its ending."""

from packprep.pipeline.readers import dataset
from packprep.pipeline.readers.arrow import ARROW
from packprep.pipeline.readers.base import Reader
from packprep.pipeline.readers.delimited import DELIMITED
from packprep.pipeline.readers.json_array import JSON_ARRAY, JSON_OBJECTS
from packprep.pipeline.readers.lines import JSON_LINES, OBJECTS, TEXT_LINES
from packprep.pipeline.readers.megatron import MEGATRON
from packprep.pipeline.readers.parquet import PARQUET
from packprep.pipeline.readers.text import PARAGRAPHS, WHOLE_FILE

READERS: dict[str, Reader] = {
    "jsonl": JSON_LINES,
    "json": JSON_ARRAY,
    "json-objects": JSON_OBJECTS,
    "csv": DELIMITED,
    "lines": TEXT_LINES,
    "paragraphs": PARAGRAPHS,
    "files": WHOLE_FILE,
    "parquet": PARQUET,
    "arrow": ARROW,
    "megatron": MEGATRON,
    "python": OBJECTS,
    dataset.FORMAT: dataset.DATASET,
    dataset.LENGTHS_FORMAT: dataset.LENGTHS,
}
