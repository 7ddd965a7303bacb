"""Arrow's string views, which Polars writes."""

import pyarrow as pa
import pytest

from packprep.pipeline.readers import READERS
from packprep.pipeline.readers.base import END, Span
from tests.building import turns
from tests.pipeline.readers.reading import read, texts

VIEW = pa.string_view()
TEXTS = [f"document {number} " * 9 for number in range(300)]


def write(path, **columns):
    table = pa.table(columns)
    with pa.ipc.new_file(path, table.schema) as writer:
        writer.write_table(table)
    return path


@pytest.mark.parametrize("coded", [False, True])
def test_text_is_read_in_steps_that_hold_only_their_own(tmp_path, coded):
    column = pa.array(TEXTS, VIEW)
    column = pa.DictionaryArray.from_arrays(range(300), column) if coded else column
    path = write(tmp_path / "a.arrow", text=column)
    assert texts(path, chunk_bytes=5000, batch_bytes=1000) == TEXTS
    span = Span(path=str(path), format="arrow", start=0, stop=END, bytes=1)
    sizes = [step.nbytes for step in READERS["arrow"].steps(span, ["text"], 1000)]
    assert coded or max(sizes) < 2000


def test_views_inside_messages(tmp_path):
    chats = [turns(text, "answer") for text in TEXTS]
    kind = pa.large_list(pa.struct({"role": VIEW, "content": VIEW}))
    path = write(tmp_path / "a.arrow", messages=pa.array(chats, kind))
    assert texts(path, role="messages", batch_bytes=1000) == chats


def test_invalid_text_spoils_only_its_row(tmp_path):
    column = pa.array([b"one", b"\xff" * 20, b"three"], pa.binary_view()).view(VIEW)
    first, second, third = (value for _, value in read(write(tmp_path / "a.arrow", text=column)))
    assert (first, third) == ("one", "three") and "not valid UTF-8" in second.cause
