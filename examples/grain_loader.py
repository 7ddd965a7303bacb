"""A packed dataset through Grain, with JAX's segment ids. It needs no torch.

python examples/grain_loader.py out
"""

import sys

import grain
import jax
import numpy as np

import packprep


def shifted(row):
    """A segment's first label is -100, so no token learns to predict the next segment."""
    targets = np.roll(row["labels"], -1)
    return {
        "inputs": row["input_ids"],
        "positions": row["position_ids"],
        "segment_ids": row["segment_ids"],
        "targets": targets.clip(0),
        "loss_mask": targets >= 0,
    }


def batches(path, size, seed=0):
    """This process's batches of [size, seq_len], without end. The iterator has Grain's state."""
    rows = grain.MapDataset.source(packprep.read_rows(path)).shuffle(seed).repeat()
    own = rows[jax.process_index() :: jax.process_count()]
    return iter(own.map(shifted).to_iter_dataset().batch(size))


def attention(q, k, v, segment_ids):
    """q, k and v are [rows, seq_len, heads, size]. Splash attention takes the ids themselves."""
    together = segment_ids[:, None, :, None] == segment_ids[:, None, None, :]
    return jax.nn.dot_product_attention(q, k, v, mask=together, is_causal=True)


if __name__ == "__main__":
    for name, values in next(batches(sys.argv[1], 2)).items():
        print(name, values.dtype, values.shape)
