"""A packed dataset as torchtitan's loader. In your trainer's config:

dataloader=PackprepLoader.Config(path="out")
"""

import json
from dataclasses import dataclass

from torchtitan.components.data.collators import TextCollator
from torchtitan.components.data.dataset import TextSequence
from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.data.types import DatasetBuildContext

import packprep


class PackprepLoader(BaseDataLoader):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        path: str
        seed: int = 0

    def __init__(self, config, *, dp_world_size, dp_rank, **sizes):
        dataset = packprep.PackedArrowDataset(config.path)
        context = DatasetBuildContext(
            read_options=None, num_mtp_layers=config.num_mtp_layers, **sizes
        )
        rows, rest = divmod(context.num_tokens_per_microbatch, dataset.seq_len)
        if rest or dataset.seq_len > context.max_context_length:
            raise ValueError(
                f"Rows of {dataset.seq_len} must fit the context and fill a microbatch."
            )
        self.max_num_documents = config.max_num_documents
        self.collate = TextCollator.Config().build(context=context)
        self.loader = packprep.PackedLoader(
            dataset, rows, seed=config.seed, rank=dp_rank, world_size=dp_world_size, drop_last=True
        )

    def __iter__(self):
        while True:
            for batch in self.loader:
                rows = batch.as_rows()
                # torchtitan wants one flat sequence, which its collator pads at the end.
                real = {name: own[rows["segment_ids"] > 0] for name, own in rows.items()}
                # A segment's first label is -100, so no token learns to predict the next segment.
                shifted = real["labels"].roll(-1)
                sequence = TextSequence(
                    input_ids=real["input_ids"], labels=shifted, positions=real["position_ids"]
                )
                yield self.collate([sequence])

    def state_dict(self):
        return {"packprep": json.dumps(self.loader.state_dict())}  # A checkpoint flattens dicts.

    def load_state_dict(self, state):
        self.loader.load_state_dict(json.loads(state["packprep"]))
