"""What one record may cost. Past these, it is refused before it can fill the memory."""

from packprep.pipeline.readers.base import Unreadable

# Escaped as JSON, 100 MB of text can take 300 MB.
RECORD_BYTES = 512 << 20
# A parsed JSON value takes up to 100 bytes, however short its text.
JSON_VALUES = 10_000_000
# Well below Python's recursion limit, so the outcome does not depend on the caller's stack.
JSON_DEPTH = 200
# Stands in for a line that was too long to keep. No record that can be decoded starts so.
LONG_LINE = b"\xffline too long"

TOO_LARGE = Unreadable(f"the record is over {RECORD_BYTES >> 20} MiB, the limit. Split it.")
TOO_MANY = Unreadable(f"the record holds over {JSON_VALUES:,} JSON values, the limit. Split it.")
TOO_DEEP = Unreadable(
    f"the JSON is nested too deeply (the limit is {JSON_DEPTH} levels). Flatten the record."
)
