"""A plugin for ms-swift. Importing it makes `swift sft` and `swift pt` take packed datasets.

    echo "import packprep.trainers.ms_swift" > plugin.py
    swift sft --external_plugins plugin.py --dataset out ...

ms-swift has no hook for data that is encoded already, so this replaces two of its methods.
"""

from typing import Any

from swift.pipelines.train.sft import SwiftSft

from packprep.errors import UsageError
from packprep.formats.columns import WEIGHTS
from packprep.trainers.plugin import JoinedRows, attach
from packprep.trainers.refusals import CUTS_ROWS, NEFTUNE, PACKED, refuse_settings

_REFUSED = {
    **dict.fromkeys(("packing", "padding_free", "group_by_length", "streaming"), PACKED),
    **dict.fromkeys(("cached_dataset", "cached_val_dataset"), "Give packed datasets only."),
    "split_dataset_ratio": "Build with --validation, and give that folder as --val_dataset.",
    "interleave_prob": "The datasets are joined, and each row is trained once an epoch.",
    "predict_with_generate": "Packed rows hold no prompts to generate from.",
    "enable_channel_loss": "Packed rows have no channels.",
    "neftune_noise_alpha": NEFTUNE,
}
_train = SwiftSft.train


def _prepare_dataset(pipeline: Any) -> list[JoinedRows | None]:
    args = pipeline.args
    if (
        type(pipeline).__name__ not in ("SwiftSft", "SwiftPretrain")
        or args.task_type != "causal_lm"
    ):
        raise UsageError(
            "packprep's plugin is for language models under `swift sft` and `swift pt`. For "
            "preferences and rewards, use packprep.trl."
        )
    refused = [(name, why) for name, why in _REFUSED.items() if getattr(args, name, None)]
    if args.sequence_parallel_size > 1:
        refused.append(("sequence_parallel_size", CUTS_ROWS))
    if args.loss_scale not in ("default", "all" if type(pipeline) is not SwiftSft else None):
        refused.append(("loss_scale", "What is trained was settled by --train-on, in the build."))
    if args.tuner_backend == "unsloth" or args.tuner_type == "longlora":
        refused.append(("unsloth and longlora", "Their attention would cross boundaries."))
    refuse_settings("ms-swift", refused)
    return [
        JoinedRows("ms-swift", own) if own else None for own in (args.dataset, args.val_dataset)
    ]


def _train_packed(pipeline: Any, trainer: Any) -> Any:
    attach(trainer, pipeline.processor)
    if any(WEIGHTS in own.features for own in (trainer.train_dataset, trainer.eval_dataset) if own):
        trainer.args.use_logits_to_keep = False  # It picks among the labels, but not their weights.
    return _train(pipeline, trainer)


SwiftSft._prepare_dataset, SwiftSft.train = _prepare_dataset, _train_packed
