"""A shard: rows in an Arrow IPC stream of one record batch, seen as flat arrays."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from packprep.errors import PackprepError
from packprep.formats.manifest import ShardInfo


@dataclass(frozen=True, kw_only=True)
class Shard:
    """Row r holds tokens `token_offsets[r]:token_offsets[r + 1]`, and likewise segments."""

    token_offsets: np.ndarray
    segment_offsets: np.ndarray
    input_ids: np.ndarray
    # Each row's own 0 and segment ends, so row r starts at `segment_offsets[r] + r`.
    cu_seqlens: np.ndarray
    doc_ids: np.ndarray
    doc_offsets: np.ndarray
    # Bit-packed, as Arrow keeps them; `unpack_bits` reads a range.
    loss_mask: np.ndarray | None = None
    desirable: np.ndarray | None = None

    @property
    def num_rows(self) -> int:
        return len(self.token_offsets) - 1

    def row_cu_seqlens(self, row: int) -> np.ndarray:
        first, last = self.segment_offsets[row : row + 2].tolist()
        return self.cu_seqlens[first + row : last + row + 1]

    @classmethod
    def from_segments(
        cls,
        *,
        input_ids: np.ndarray,
        lengths: np.ndarray,
        segment_offsets: np.ndarray,
        doc_ids: np.ndarray,
        doc_offsets: np.ndarray,
        loss_mask: np.ndarray | None = None,
        desirable: np.ndarray | None = None,
    ) -> "Shard":
        ends = np.cumsum(lengths)
        token_offsets = np.concatenate([[0], ends])[segment_offsets]
        ends_in_row = ends - np.repeat(token_offsets[:-1], np.diff(segment_offsets))
        return cls(
            token_offsets=token_offsets.astype(np.int32),
            segment_offsets=segment_offsets.astype(np.int32),
            input_ids=input_ids,
            cu_seqlens=np.insert(ends_in_row, segment_offsets[:-1], 0).astype(np.int32),
            doc_ids=np.ascontiguousarray(doc_ids, np.int64),
            doc_offsets=np.ascontiguousarray(doc_offsets, np.int64),
            loss_mask=None if loss_mask is None else np.packbits(loss_mask, bitorder="little"),
            desirable=None if desirable is None else np.packbits(desirable, bitorder="little"),
        )


def unpack_bits(bits: np.ndarray, start: int, stop: int) -> np.ndarray:
    unpacked = np.unpackbits(bits[start // 8 : (stop + 7) // 8], bitorder="little")
    return unpacked[start % 8 : start % 8 + stop - start].view(np.bool_)


def write_shard(path: Path, shard: Shard) -> None:
    tokens, segments = shard.token_offsets, shard.segment_offsets
    columns = {
        "input_ids": _lists(tokens, shard.input_ids),
        "cu_seqlens": _lists(segments + np.arange(len(segments), dtype=np.int32), shard.cu_seqlens),
        "doc_ids": _lists(segments, shard.doc_ids),
        "doc_offsets": _lists(segments, shard.doc_offsets),
    }
    if shard.loss_mask is not None:
        columns["loss_mask"] = _lists(tokens, shard.loss_mask, pa.bool_())
    if shard.desirable is not None:
        columns["desirable"] = _lists(segments, shard.desirable, pa.bool_())
    batch = pa.RecordBatch.from_arrays(list(columns.values()), names=list(columns))
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_stream(file, batch.schema) as writer:
        writer.write_batch(batch)


def read_shard(folder: Path, info: ShardInfo) -> Shard:
    """Maps the shard in constant time. The arrays keep the mapping alive, but no descriptor."""
    path = folder / info.name
    try:
        with pa.memory_map(str(path)) as file:
            if file.size() != info.bytes:
                raise ValueError(f"it has {file.size():,} bytes, not {info.bytes:,}")
            batch = pa.ipc.open_stream(file).read_next_batch()
        batch.validate()
        if batch.num_rows != info.rows:
            raise ValueError(f"it has {batch.num_rows:,} rows, not {info.rows:,}")
        optional = {"loss_mask", "desirable"}.intersection(batch.schema.names)
        return Shard(
            token_offsets=_view(batch["input_ids"].offsets),
            segment_offsets=_view(batch["doc_ids"].offsets),
            input_ids=_view(batch["input_ids"].values),
            cu_seqlens=_view(batch["cu_seqlens"].values),
            doc_ids=_view(batch["doc_ids"].values),
            doc_offsets=_view(batch["doc_offsets"].values),
            **{name: np.frombuffer(batch[name].values.buffers()[1], np.uint8) for name in optional},
        )
    except (OSError, ValueError, KeyError, StopIteration, pa.ArrowException) as error:
        cause = "missing" if isinstance(error, FileNotFoundError) else f"damaged ({error})"
        raise PackprepError(
            f"{path}: the shard is {cause}. Copy it again, or build the dataset again."
        ) from error


# Both directions go through raw buffers: pa.array() and to_numpy() would import pandas.
def _lists(offsets: np.ndarray, values: np.ndarray, item: pa.DataType | None = None) -> pa.Array:
    item = item or pa.from_numpy_dtype(values.dtype)
    flat = pa.Array.from_buffers(item, int(offsets[-1]), [None, pa.py_buffer(values)])
    buffers = [None, pa.py_buffer(offsets)]
    return pa.Array.from_buffers(pa.list_(item), len(offsets) - 1, buffers, children=[flat])


def _view(array: pa.Array) -> np.ndarray:
    return np.frombuffer(array.buffers()[1], str(array.type), len(array))
