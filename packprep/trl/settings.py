"""Which of TRL's settings a packed dataset cannot honour, and what to do instead."""

import warnings
from typing import Any

from packprep.errors import UsageError
from packprep.formats.manifest import Manifest
from packprep.loader.dataset import PackedDataset, source_of
from packprep.trainers.refusals import NEFTUNE

_NO_LOGITS = "It needs all of the logits, which are never made. Leave it out."
_ARGUMENTS = {
    "data_collator": "The rows are collated already. Leave it out.",
    "formatting_func": "The dataset is tokenized already. Format the records before the build.",
    "compute_loss_func": _NO_LOGITS,
    "compute_metrics": _NO_LOGITS,
    "preprocess_logits_for_metrics": _NO_LOGITS,
}


def _at_build(flag: str) -> str:
    return f"That was settled when the dataset was built: use packprep build {flag} instead."


# Each is refused unless it has its default.
_SETTINGS = {
    "assistant_only_loss": _at_build("--train-on"),
    "completion_only_loss": _at_build("--train-on"),
    "chat_template_path": _at_build("--chat-template"),
    "dataset_text_field": _at_build("--field"),
    "eos_token": _at_build("--eos-token"),
    "packing_strategy": _at_build("--strategy"),
    "truncation_mode": _at_build("--overflow"),
    "label_smoothing_factor": _NO_LOGITS,
    "neftune_noise_alpha": f"{NEFTUNE} Leave it out.",
    "precompute_ref_log_probs": "Leave it out. With PEFT, no second model is needed either.",
}


def check_arguments(arguments: dict[str, Any]) -> None:
    """Those of a trainer's constructor, by name."""
    for name, way_out in _ARGUMENTS.items():
        if arguments.get(name) is not None:
            raise UsageError(f"A packed trainer cannot take {name}. {way_out}")
    if (args := arguments.get("args")) is None:
        return
    for name, way_out in _SETTINGS.items():
        if hasattr(args, name) and getattr(args, name) != getattr(type(args), name):
            raise _refusal(args, name, way_out)
    if args.train_sampling_strategy not in ("random", "sequential"):
        raise _refusal(args, "train_sampling_strategy", "Rows are of one length. Leave it out.")
    if args.accelerator_config.split_batches:
        raise UsageError("A packed trainer cannot split_batches. Give each rank's batch size.")
    if args.world_size > 1 and not args.average_tokens_across_devices:
        raise _refusal(args, "average_tokens_across_devices", "The mean is always over all ranks.")


def check_parallelism(trainer: Any) -> None:
    if trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size() > 1:
        raise UsageError(
            "A packed trainer gives every rank rows of its own, so it cannot run under tensor, "
            "context or sequence parallelism. Use PackedLoader(context_parallel=...) in a loop."
        )


def check_lengths(args: Any, dataset: PackedDataset) -> None:
    source = source_of(dataset, "A packed trainer")
    if isinstance(multiple := args.pad_to_multiple_of, int) and multiple > 1:
        warnings.warn(
            f"pad_to_multiple_of={multiple} has no effect: packed batches are not padded.",
            stacklevel=1,
        )
    longest = max(_longest_sequence(stored.manifest) for stored in source.datasets)
    if args.max_length is None or args.max_length >= longest:
        return
    cause = f"The dataset's sequences may have {longest:,} tokens, and none is cut"
    if args.max_length != type(args).max_length:
        raise _refusal(args, "max_length", f"{cause}. Give None, or build with --max-doc-len.")
    warnings.warn(f"{cause} to TRL's default max_length. Give max_length=None.", stacklevel=1)


def _longest_sequence(manifest: Manifest) -> int:
    limit = manifest.options.get("max_doc_len") or manifest.seq_len
    return int(min(manifest.seq_len, limit, manifest.stats.document_lengths["max"]))


def _refusal(args: Any, name: str, way_out: str) -> UsageError:
    return UsageError(f"A packed trainer cannot honour {name}={getattr(args, name)!r}. {way_out}")
