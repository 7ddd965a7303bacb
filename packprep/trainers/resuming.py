"""Keeps transformers' Trainer, and the trainers built on it, from resuming at the wrong rows.

Trainer saves only its count of steps, and resumes by passing over that many. That is right only if
the rows and their order are as before, so each checkpoint also notes what they were.
"""

import math
from typing import Any

import transformers.trainer
from torch.utils.data import ConcatDataset, Subset
from transformers import TrainerCallback

from packprep.errors import PackprepError
from packprep.formats.manifest import digest
from packprep.loader.dataset import PackedDataset
from packprep.loader.stored import StoredRows
from packprep.order.exclusions import Exclusions, restore_exclusions, save_exclusions

_WAY_OUT = (
    "Resume with the old dataset and settings. To change them, start a new run that has the "
    "checkpoint as its model."
)


class PackprepResumeCheck(TrainerCallback):
    """It does nothing unless the training set is a packed one."""

    def on_train_begin(
        self, args: Any, state: Any, control: Any, train_dataloader: Any = None, **others: Any
    ) -> None:
        datasets, identity = _describe(getattr(train_dataloader, "dataset", None))
        if not datasets:
            return
        rows_per_step = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        order = {
            "dataset": digest(identity),
            "rows a step": rows_per_step,
            "seed": args.seed if args.data_seed is None else args.data_seed,
            "train_sampling_strategy": getattr(args, "train_sampling_strategy", "random"),
        }
        # Trainer writes this dict to trainer_state.json, and has just read it back from there.
        notes, name = state.stateful_callbacks, type(self).__name__
        saved_order, saved_exclusions = _read_note(notes.get(name))
        if state.global_step and not args.ignore_data_skip:
            _require_same_order(saved_order, order)
            batch_steps = len(train_dataloader) / args.gradient_accumulation_steps
            full_steps = min(batch_steps, len(train_dataloader.dataset) / rows_per_step)
            _require_same_place(state, math.ceil(batch_steps), full_steps)
        exclusions = save_exclusions(datasets, restore_exclusions(saved_exclusions, datasets))
        notes[name] = {
            "order": order,
            "excluded": exclusions,
            "checksum": _checksum(order, exclusions),
        }


def check_resuming(trainer: Any) -> None:
    trainer.remove_callback(PackprepResumeCheck)
    trainer.add_callback(PackprepResumeCheck)


def check_resuming_in_every_trainer() -> None:
    """For a plain Trainer, which no code of packprep's gets to see."""
    defaults = transformers.trainer.DEFAULT_CALLBACKS
    if PackprepResumeCheck not in defaults:
        defaults.append(PackprepResumeCheck)


def _describe(dataset: Any) -> tuple[list[StoredRows], Any]:
    """The stored datasets behind a training set, and a value that stands for its rows."""
    if isinstance(dataset, PackedDataset):
        return dataset._source.datasets, dataset._source.fingerprint
    if isinstance(dataset, Subset):
        stored, identity = _describe(dataset.dataset)
        return stored, stored and [identity, list(map(int, dataset.indices))]
    if isinstance(dataset, ConcatDataset):
        parts = list(map(_describe, dataset.datasets))
        return [d for stored, _ in parts for d in stored], [identity for _, identity in parts]
    return [], None


def _checksum(order: dict[str, Any], exclusions: Exclusions) -> str:
    return digest([sorted(order.items()), exclusions])


def _read_note(note: Any) -> tuple[dict[str, Any], Exclusions]:
    """A checkpoint of packprep 0.2 has none."""
    if note is None:
        return {}, []
    try:
        if note["checksum"] == _checksum(note["order"], note["excluded"]):
            return note["order"], list(map(tuple, note["excluded"]))
    except (KeyError, TypeError, AttributeError):
        pass
    raise PackprepError(
        f"The checkpoint's trainer_state.json is damaged in {PackprepResumeCheck.__name__}, which "
        "says what data it was saved for. Resume from another checkpoint."
    )


def _require_same_order(saved: dict[str, Any], now: dict[str, Any]) -> None:
    changed = [name for name in now if saved.get(name, now[name]) != now[name]]
    if "dataset" in changed:
        raise PackprepError(
            "This checkpoint was saved for another dataset, so resuming would repeat some records "
            "and never show others. A dataset that was built again with other records or options "
            f"is another one, and so is a mix with other weights. {_WAY_OUT}"
        )
    if changed:
        causes = "; ".join(f"{name}: {saved[name]}, now {now[name]}" for name in changed)
        raise PackprepError(
            f"This checkpoint was saved with other settings ({causes}), so resuming would repeat "
            f"some records and never show others. {_WAY_OUT}"
        )


def _require_same_place(state: Any, epoch_steps: int, full_steps: float) -> None:
    """Every checkpoint says how far into an epoch it was, even one that has no note.

    `full_steps` is the epoch's rows over a step's. Trainer counts an epoch in batches, so its
    figure lies between the two counts of steps, by the batch size.
    """
    epochs, steps = divmod(state.global_step, epoch_steps)
    resumed_at = epochs + steps / epoch_steps
    latest = epochs + steps / full_steps
    rounding = 0.01 / epoch_steps
    if state.epoch is not None and not resumed_at - rounding <= state.epoch <= latest + rounding:
        raise PackprepError(
            f"This checkpoint was saved at epoch {state.epoch:.4g}, but its {state.global_step:,} "
            f"steps now come to epoch {resumed_at:.4g}, so resuming would repeat or skip records. "
            "It was saved for another dataset, with other rows a step, or by a run that had "
            f"ignore_data_skip. {_WAY_OUT}"
        )
