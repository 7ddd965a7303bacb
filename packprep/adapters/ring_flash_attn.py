"""A part as ring-flash-attn takes it."""

from typing import Any

from torch.nn import functional

from packprep.parallel.groups import process_group
from packprep.tensors import PartTensors


def ring_flash_attn_arguments(part: PartTensors, group: Any) -> dict[str, Any]:
    # Its functions default to two-way attention, under which a segment would see its padding.
    common = {"causal": True, "group": process_group(part, group)}
    queries = part.cu_seqlens.unique_consecutive()
    longest = int(queries.diff().max())
    if part.layout != "contiguous":
        return {"cu_seqlens": queries, "max_seqlen": longest, **common}
    # Only the first segment can have keys on earlier ranks, as many as its first position says.
    earlier, start = int(part.position_ids[0]), part.rank * len(part.input_ids)
    keys = functional.pad(queries[1:] + earlier, (1, 0))
    return {
        "cu_seqlens_q": queries,
        "cu_seqlens_k": keys,
        "max_seqlen_q": longest,
        "max_seqlen_k": int(keys.diff().max()),
        "heads_k_stride": 1,
        "local_k_slice": slice(start - earlier, start + len(part.input_ids)),
        **common,
    }
