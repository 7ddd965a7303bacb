"""How work is divided. None of it depends on the machine, so neither do the output's bytes."""

from dataclasses import dataclass

# A task's own files and receipt cost as much as encoding a quarter of a megabyte.
_WORTH_A_TASK = 8 << 20


@dataclass(frozen=True, kw_only=True)
class Sizes:
    min_chunk_bytes: int = 2 << 20
    max_chunk_bytes: int = 128 << 20
    # Chunks that a shard draws on. This bounds the reads that writing one takes.
    block_chunks: int = 512
    # Segments packed together. This bounds the planner's memory.
    group_segments: int = 2 << 20
    shard_tokens: int = 32 << 20
    # Of documents.parquet, written by one task
    table_records: int = 1 << 20

    def chunk_bytes(self, input_bytes: int) -> int:
        """Enough chunks to keep many workers level, few enough to keep the working files few."""
        wanted = max(input_bytes // 256, min(input_bytes // 32, _WORTH_A_TASK - 1))
        # A power of two, so that mending one file does not move the chunks of the others.
        return min(max(1 << wanted.bit_length(), self.min_chunk_bytes), self.max_chunk_bytes)
