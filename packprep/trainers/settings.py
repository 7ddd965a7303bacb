"""The settings of TRL, Axolotl and ms-swift that a packed trainer cannot honour, in one table.

Ignoring one would train something other than what the user asked for, so each is refused:

    A packed trainer cannot honour acc_strategy='seq'. Accuracy is counted by token.

TRL's settings are looked up here only for a built dataset. With TRL's own data nothing is refused:
`_why_never_packed` in trl/base.py names what makes the trainer run padded batches instead.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from packprep.errors import UsageError
from packprep.loader.rows import RowSource

TrainerName = Literal["trl", "axolotl", "ms_swift"]


@dataclass(frozen=True)
class _Unsupported:
    """A reason with its way out, and the names of each trainer's settings that it applies to."""

    reason: str
    trl: Sequence[str] = ()
    axolotl: Sequence[str] = ()
    ms_swift: Sequence[str] = ()
    # Which of the values that a user may choose are refused.
    when: Callable[[Any], bool] = lambda value: True
    # Whether it stands in the way of a built dataset only, and works with the trainer's data.
    built_only: bool = False


def _settled_by(flag: str) -> str:
    return f"That was settled when the dataset was built. Leave it out, and build with {flag}."


_UNSUPPORTED = [
    # What the build has decided
    _Unsupported(
        _settled_by("--train-on"),
        trl=["assistant_only_loss", "completion_only_loss"],
        axolotl=["train_on_inputs"],
        ms_swift=["loss_scale"],
        built_only=True,
    ),
    _Unsupported(_settled_by("--chat-template"), trl=["chat_template_path"]),
    _Unsupported(_settled_by("--field text=COLUMN"), trl=["dataset_text_field"]),
    _Unsupported(_settled_by("--eos-token"), trl=["eos_token"]),
    _Unsupported(_settled_by("--strategy"), trl=["packing_strategy"]),
    _Unsupported(_settled_by("--overflow"), trl=["truncation_mode"]),
    _Unsupported(
        "The dataset is tokenized already. Format the records before the build.",
        trl=["formatting_func"],
    ),
    _Unsupported(
        "The rows are packed already. Leave it out.",
        trl=["data_collator"],
        axolotl=["group_by_length", "balance_labels"],
        ms_swift=["group_by_length", "streaming"],
        built_only=True,
    ),
    _Unsupported(
        "The plugin packs each step itself. Leave it out, and count batch sizes in samples.",
        axolotl=["sample_packing", "batch_flattening", "dpo_padding_free"],
        ms_swift=["packing", "padding_free"],
    ),
    _Unsupported(
        "A step is packed, so it has no padding to save. Leave it out.",
        trl=["train_sampling_strategy"],
        when=lambda strategy: strategy not in ("random", "sequential"),
    ),
    # Other ways of loading data
    _Unsupported("List the data under `datasets`.", axolotl=["pretraining_dataset"]),
    _Unsupported(
        "A built dataset is read from its shards. Leave it out.",
        axolotl=["streaming"],
        ms_swift=["cached_dataset", "cached_val_dataset"],
        built_only=True,
    ),
    _Unsupported(
        "A packed dataset is read whole, and each row is trained once an epoch.",
        axolotl=["shards", "shards_idx", "preprocess_shards"],
        ms_swift=["interleave_prob"],
        built_only=True,
    ),
    _Unsupported(
        "Build with --validation, and list that folder under `test_datasets`.",
        axolotl=["val_set_size"],
        built_only=True,
    ),
    _Unsupported(
        "Build with --validation, and give that folder as --val_dataset.",
        ms_swift=["split_dataset_ratio"],
        built_only=True,
    ),
    _Unsupported(
        "It cannot read a packed dataset. Leave it out.",
        axolotl=["fix_untrained_tokens"],
        built_only=True,
    ),
    # Losses and models
    _Unsupported(
        "It needs all of the logits, which are never made. Leave it out.",
        trl=["compute_loss_func", "label_smoothing_factor"],
        axolotl=["dpo_use_weighting"],
    ),
    _Unsupported(
        "The plugin is for supervised training and DPO; see packprep.trl.",
        axolotl=["rl", "reward_model", "process_reward_model", "orpo_alpha"],
        ms_swift=["rlhf_type"],
        when=lambda method: method != "dpo",
    ),
    _Unsupported(
        "Accuracy is counted by token.",
        ms_swift=["acc_strategy"],
        when=lambda strategy: strategy != "token",
    ),
    _Unsupported("A packed sample's positions have no gaps.", axolotl=["use_pose"]),
    _Unsupported(
        "Packed rows hold no prompts to generate from.",
        ms_swift=["predict_with_generate"],
        built_only=True,
    ),
    _Unsupported("Packed rows have no channels.", ms_swift=["enable_channel_loss"]),
    _Unsupported(
        "Its attention would cross boundaries.",
        ms_swift=["tuner_backend", "tuner_type"],
        when=lambda tuner: tuner in ("unsloth", "longlora"),
    ),
    # Several ranks
    _Unsupported("Leave it out, and give each rank's batch size.", trl=["split_batches"]),
    _Unsupported("The mean is always over all ranks.", trl=["average_tokens_across_devices"]),
    _Unsupported(
        "Every rank gets different rows, and takes them whole. To share rows among ranks, use "
        "PackedLoader(context_parallel=...) in a loop.",
        axolotl=["context_parallel_size"],
        ms_swift=["sequence_parallel_size"],
        when=lambda size: size > 1,
    ),
]


def refuse_settings(
    trainer: TrainerName, chosen_value: Callable[[str], Any], built: bool = True
) -> None:
    """Raises, with a line for each setting of the table that the user has chosen.

    `chosen_value` gives a setting's value by its name, or None if the user has left it alone.
    `built` says whether the data is a built dataset.
    """
    refusals = []
    for unsupported in _UNSUPPORTED:
        if unsupported.built_only and not built:
            continue
        for name in getattr(unsupported, trainer):
            value = chosen_value(name)
            if value is not None and unsupported.when(value):
                refusals.append(describe_refusal(name, value, unsupported.reason))
    if refusals:
        raise UsageError("\n".join(refusals))


class LengthLimit(NamedTuple):
    """A trainer's setting for the most tokens in a sequence."""

    name: str
    tokens: int | None

    def refuse_if_below(self, longest: int) -> None:
        """The trainer would cut a longer sequence, but a stored one stays as it is."""
        if self.tokens and longest > self.tokens:
            reason = (
                f"The dataset's sequences may have {longest:,} tokens, and none is cut or dropped. "
                f"Raise it to that, or build with --max-doc-len {self.tokens} and an --overflow."
            )
            raise UsageError(describe_refusal(self.name, self.tokens, reason))


def bound_sequence_length(source: RowSource) -> int:
    """A bound from the manifests, since finding the longest would mean reading every shard."""
    manifests = [stored.manifest for stored in source.datasets]
    return int(max(min(one.max_doc_len, one.stats.document_lengths["max"]) for one in manifests))


def describe_refusal(name: str, value: Any, reason: str) -> str:
    """Returns the message for one setting. It leaves out a value such as a function."""
    setting = f"{name}={value!r}" if isinstance(value, str | int | float) else name
    return f"A packed trainer cannot honour {setting}. {reason}"
