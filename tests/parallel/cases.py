"""The data of the context-parallel tests, shared by the ranks and by the tests that judge them."""

import numpy as np
import torch

from tests.support import segment
from tests.training import VOCAB, random_rows

LAYOUTS = ("contiguous", "ring", "zigzag")
SEQ_LEN = 96


def _ids(length):
    return np.random.default_rng(length).integers(1, VOCAB, length).tolist()


def _chat(*turns):
    mask = [number % 2 == 1 for number, length in enumerate(turns) for _ in range(length)]
    return segment(_ids(len(mask)), mask)


ROWS = {
    "five documents": [segment(_ids(length)) for length in (7, 16, 1, 22, 13)],
    "one document": [segment(_ids(61))],
    # The long prompt leaves a contiguous rank without targets.
    "chats": [_chat(33, 3), _chat(2, 3, 4, 2), _chat(3, 5)],
    "one id twice": [segment(_ids(9), doc=5), segment(_ids(14), doc=5, offset=9)],
}
# With two rows a step and group, the last step leaves a group nothing but padding.
EPOCH = random_rows(5, 64, masked=True, align=8)

# (query heads, key heads, options). Some counts do not divide among 2 or 4 ranks.
ATTENTION = [
    (8, 4, {}),
    (4, 1, {"causal": False}),
    (6, 2, {"window": 5}),
    (9, 3, {"softcap": 0.7, "scale": 0.9}),
    (1, 1, {"window": 3, "causal": False}),
]


def alignment(layout, ranks):
    return {"contiguous": 1, "ring": ranks, "zigzag": 2 * ranks}[layout]


def whole_tensors(tokens, heads, kv_heads, dim=8):
    """q, k, v and the gradient of the output: the same in every process."""
    generator = torch.Generator().manual_seed(heads)
    counts = (heads, kv_heads, kv_heads, heads)
    return [torch.randn(tokens, count, dim, generator=generator) for count in counts]
