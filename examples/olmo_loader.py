"""A packed dataset as OLMo-core's loader. Its attention backend must be one that masks documents.

trainer_config.build(train_module, PackprepLoader("out", work_dir=..., global_batch_size=...))
"""

import torch
from olmo_core.data import TextDataLoaderBase
from torch.nn.utils.rnn import pad_sequence

import packprep


def olmo_batch(batch):
    rows = batch.as_rows()
    # Padding counts as a document too, since the lengths must add up to the row's.
    lengths = [torch.unique_consecutive(own, return_counts=True)[1] for own in rows["segment_ids"]]
    return {
        "input_ids": rows["input_ids"],
        "label_mask": rows["labels"] != -100,
        "doc_lens": pad_sequence(lengths, batch_first=True).int(),
        "max_doc_lens": [int(own.max()) for own in lengths],
    }


class PackprepLoader(TextDataLoaderBase):
    """`global_batch_size` counts tokens. The other options are those of the base class."""

    def __init__(self, path, seed=0, **options):
        super().__init__(collator=None, **options)
        self.dataset, self.seed = packprep.PackedArrowDataset(path), seed

    def _loader(self):
        rows, rest = divmod(self.rank_batch_size, self.dataset.seq_len)
        if rest:
            raise ValueError(f"Rows of {self.dataset.seq_len} tokens must fill a rank's batch.")
        ranks = {"rank": self.dp_rank, "world_size": self.dp_world_size}
        return packprep.PackedLoader(self.dataset, rows, seed=self.seed, drop_last=True, **ranks)

    @property
    def total_batches(self):
        return len(self._loader())

    def reshuffle(self, epoch=None, **options):
        self._epoch = (self._epoch or 0) + 1 if epoch is None else epoch  # Counted from 1

    def _iter_batches(self):
        loader = self._loader()
        if self.batches_processed < len(loader):
            loader.skip((self.epoch - 1) * len(loader) + self.batches_processed)
            yield from map(olmo_batch, loader)

    def get_mock_batch(self):
        return olmo_batch(next(iter(self._loader())))

    def state_dict(self):
        order = self._loader().state_dict()
        return {"epoch": self._epoch, "tokens": self.tokens_processed, "packprep": order}

    def load_state_dict(self, state):
        if "packprep" in state:
            self.seed = state["packprep"]["seed"]
            self._loader().load_state_dict(state["packprep"])  # It refuses another dataset.
        self._epoch, self.tokens_processed = state["epoch"], state["tokens"]
        self.batches_processed = self.tokens_processed // self.global_batch_size
