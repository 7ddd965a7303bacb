"""The boundaries of the call in progress. Many models do not pass them on to their layers."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor

from packprep.adapters.prepared.images import TwoWay, cannot_take_images, fit_images
from packprep.adapters.prepared.vocabulary import require_same_tokenizer
from packprep.adapters.transformers_attention import (
    NAME,
    boundaries_at,
    register_attention,
)
from packprep.adapters.transformers_guards import BatchInfo, find_batch_info, open_inputs
from packprep.adapters.transformers_inputs import first_position
from packprep.adapters.transformers_mask import UnbuiltPackprepMask
from packprep.adapters.transformers_part import KEYWORD
from packprep.adapters.ulysses import wraps_attention
from packprep.errors import UsageError
from packprep.tensors import Keys


class Boundaries:
    """Where the segments of one call lie, with its rows laid end to end."""

    def __init__(self, cu_seqlens: Tensor, longest: int | None, keys: Keys | None = None) -> None:
        self.cu_seqlens, self.keys = cu_seqlens, keys
        self.two_way: TwoWay | None = None
        self.longest = int(cu_seqlens.diff().max()) if longest is None else longest
        # What one layer has worked out from them, for the next.
        self.derived: dict[Any, Any] = {}


class Preparation:
    """What the hooks of one prepared model share."""

    def __init__(
        self,
        recurrent: bool,
        backend: str = "auto",
        check_tokenizer: bool = True,
        model_name: str = "",
    ) -> None:
        self.recurrent, self.backend, self.check_tokenizer = recurrent, backend, check_tokenizer
        # Where the whole model was loaded from. A text model within it may name another place.
        self.model_name = model_name
        self.boundaries: Boundaries | None = None  # None in a call that is not packed.
        self.read_by_head = False
        # What a multimodal model has taken from its arguments, on the way to its text model
        self.opened: tuple[BatchInfo, TwoWay | None] | None = None

    def __reduce__(self) -> tuple:
        return _restore, (self.recurrent, self.backend, self.check_tokenizer, self.model_name)

    def read(self, forward: Any, args: tuple, kwargs: dict[str, Any], pools: bool = False) -> None:
        """The arguments are those of a call to `forward`. A head that `pools` heeds no mask."""
        info = self._batch_info(args, kwargs)
        args, kwargs = open_inputs(args, kwargs)
        if len(args) > 1:
            kwargs = _by_name(forward, args) | kwargs
        if self.recurrent and (KEYWORD in kwargs or wraps_attention(NAME)):
            raise UsageError(
                "This model's recurrent or conv layers would not see the tokens on other ranks. "
                "Train it on whole batches, without context parallelism."
            )
        if info is not None and (info.keys or info.family) and wraps_attention(NAME):
            raise UsageError("Ulysses cannot take shared prefixes or images. Train without it.")
        if info is not None and info.keys is not None and self.recurrent:
            raise UsageError(
                "This model's recurrent or conv layers cannot carry on from a shared prefix. "
                "Repack the dataset without --share-prefixes."
            )
        self.boundaries = None if KEYWORD in kwargs else _read_boundaries(args, kwargs, info)
        if self.boundaries is None and KEYWORD not in kwargs:
            _refuse_other_packing(kwargs, heeds_masks=not (self.recurrent or pools))

    def _batch_info(self, args: tuple, kwargs: dict[str, Any]) -> BatchInfo | None:
        if self.opened is not None:
            return self.opened[0]
        return find_batch_info([*args, *kwargs.values()])

    def enter_multimodal(self, model: Any, args: tuple, kwargs: dict[str, Any]) -> tuple | None:
        """Runs before the model that joins images to text. Its vision tower gets no boundaries."""
        self.opened = None
        if (info := self._batch_info(args, kwargs)) is None:
            return None
        args, kwargs = open_inputs(args, kwargs)
        if args:
            kwargs = _by_name(model.forward, args) | kwargs
        self.opened = info, fit_images(model, info, kwargs) if info.family else None
        return (), kwargs

    def enter(self, text: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict]:
        """Runs before the text model."""
        info = self._batch_info(args, kwargs)
        try:
            if not self.read_by_head:
                self.read(text.forward, args, kwargs)
        finally:
            opened, self.opened = self.opened, None
        args, kwargs = open_inputs(args, kwargs)
        if self.check_tokenizer and info is not None and info.tokenizer is not None:
            require_same_tokenizer(text, self.model_name, info.tokenizer)
        if self.boundaries is None:
            return args, kwargs
        if opened is not None:
            self.boundaries.two_way = opened[1]
        elif info is not None and info.family:
            raise cannot_take_images(text, info)
        if text.config._attn_implementation != NAME:
            raise UsageError(
                f"This model's attention was changed to {text.config._attn_implementation} after "
                "it was prepared, so it may cross boundaries. Call packprep.prepare(model) again."
            )
        positions, first = kwargs.get("position_ids"), first_position(text.config)
        if first and positions is not None:  # Whether or not `for_transformers` had the config.
            kwargs["position_ids"] = positions - positions[:, :1] + first
        return args, kwargs

    def leave(self, text: Any, args: tuple, output: Any) -> None:
        """Runs after the text model."""
        # A compiled graph holds its own boundaries, but recurrent layers run outside the graph.
        if self.recurrent or not torch.compiler.is_compiling():
            self._recall_in_backward(output[0])

    @torch.compiler.disable
    def _recall_in_backward(self, hidden: Tensor) -> None:
        """Gradient checkpointing runs the layers again, perhaps after a call with other boundaries.

        Autograd finishes the later call before it starts on the earlier, so one hook a call serves.
        """
        if hidden.requires_grad:
            hidden.register_hook(partial(self._recall, self.boundaries))

    def _recall(self, boundaries: Boundaries | None, gradient: Tensor) -> None:
        self.boundaries = boundaries


def _restore(*settings: Any) -> Preparation:
    register_attention()  # A pickle may be loaded in another process.
    return Preparation(*settings)


def _by_name(forward: Any, args: tuple) -> dict[str, Any]:
    return dict(zip(inspect.signature(forward).parameters, args, strict=False))


def _tokens(args: tuple, kwargs: dict[str, Any]) -> Tensor | None:
    for given in (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds")):
        if given is not None:
            return given
    return None


def _read_boundaries(
    args: tuple, kwargs: dict[str, Any], info: BatchInfo | None
) -> Boundaries | None:
    """From cu_seq_lens, as packprep gives them, or else from positions that fall back, as TRL's."""
    cu_seqlens = kwargs.get("cu_seq_lens_q") if info is None else info.cu_seqlens
    positions: Any = kwargs.get("position_ids")
    if cu_seqlens is None and (positions is None or positions.shape[-1] == 1):
        return None
    if (inputs := _tokens(args, kwargs)) is None:
        return None  # The model has its own error for that.
    rows, tokens = inputs.shape[:2]
    mask = _padding_mask(kwargs.get("attention_mask"))

    if cu_seqlens is None:
        if positions.ndim == 3 and len(positions) == 4:  # Text, then time, height and width.
            positions = positions[0]
        if positions.ndim != 2 or (mask is not None and mask.ndim != 2):
            return None
        restarts = (positions.diff() < 1).expand(rows, -1)
        if mask is not None:  # Padding has any positions.
            real = mask[:, -tokens:].bool()
            restarts = restarts & real[:, 1:] & real[:, :-1]
        if not restarts.any():
            return None
        cu_seqlens = boundaries_at(restarts)
    elif (segments := kwargs.get("seq_idx")) is not None and segments.shape[-1] != tokens:
        raise UsageError(
            f"The batch's boundaries are for {segments.shape[-1]:,} tokens, and the model got "
            f"{tokens:,}. Prompt tuning and other libraries' context parallelism cannot take "
            "packed batches: use LoRA, and PackedLoader(context_parallel=...)."
        )
    if mask is not None and not (mask.ndim == 2 and mask.all()):
        raise UsageError(
            "A packed batch came with an attention_mask that hides tokens. Leave the mask out: "
            "padding is in segments of its own."
        )
    if info is None:
        return Boundaries(cu_seqlens, kwargs.get("max_length_q"))
    keys = info.keys
    if keys is not None:
        keys = Keys(keys.places.to(inputs.device), keys.bounds.to(inputs.device))
    return Boundaries(cu_seqlens.to(inputs.device), info.longest, keys)


def _refuse_other_packing(kwargs: dict[str, Any], heeds_masks: bool) -> None:
    """A call that is packed, but gives its boundaries in a form that not every layer can follow."""
    positions, segments = kwargs.get("position_ids"), kwargs.get("seq_idx")
    mask = _padding_mask(kwargs.get("attention_mask"))
    if heeds_masks and mask is not None and mask.ndim == 4:
        return
    packed = segments is not None and bool((segments.diff() != 0).any())
    if positions is not None and positions.shape[-1] > 3:
        # ..., 7, 8, 0, 1, which padding never gives
        steps = positions.diff()
        turns = (steps[..., :-2] == 1) & (positions[..., 2:-1] == 0) & (steps[..., 2:] == 1)
        packed = packed or bool(turns.any())
    if packed:
        raise UsageError(
            "This batch is packed, but not all of this model's layers could follow its boundaries. "
            "Pass what batch.for_transformers(model.config) gives, and no attention_mask."
        )


def _padding_mask(mask: Any) -> Any:
    """A multimodal model hands its text model a finished mask, or one for each type of layer."""
    if isinstance(mask, dict):
        mask = next(iter(mask.values()))
    return mask.request.get("attention_mask") if isinstance(mask, UnbuiltPackprepMask) else mask
