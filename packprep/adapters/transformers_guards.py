"""Arguments on which a model fails, where it would otherwise give a plausible but wrong loss.

A transformers model ignores a keyword that it does not know. So what only a prepared model honours
travels inside an argument that every model must use: its positions, `use_cache` or its labels.
"""

from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from packprep.errors import UsageError
from packprep.formats.columns import IMAGES, SHARED_PREFIXES
from packprep.tensors import BatchTensors

WEIGHTS_KEYWORD = "packprep_weights"


class Tripwire:
    """Stands for a tensor, and raises `error` when it is used as one."""

    def error(self) -> UsageError:
        raise NotImplementedError

    def to(self, *args: Any, **kwargs: Any) -> Self:
        return self

    def pin_memory(self) -> Self:
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        raise self.error()

    def _refuse(self, *args: Any) -> NoReturn:
        raise self.error()

    __getitem__ = __add__ = __sub__ = _refuse

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise object.__new__(cls).error()


class Sealed(Tripwire):
    """The positions and boundaries of a batch with shared prefixes or images."""

    feature = f"{SHARED_PREFIXES} or {IMAGES}"

    def __init__(self, batch: BatchTensors, positions: Tensor) -> None:
        self.positions, self.keys = positions, batch._keys
        self.cu_seqlens, self.longest = batch.cu_seqlens, batch.max_seqlen
        images = batch._images
        self.family = None if images is None else images.processor["family"]
        self.blank = images is not None and images.blank
        self.feature = SHARED_PREFIXES if images is None else IMAGES

    __bool__ = Tripwire._refuse

    def error(self) -> UsageError:
        return UsageError(
            f"This batch has {self.feature.replace('_', ' ')}, which only a prepared model "
            "honours. Call packprep.prepare(model). To read the positions or the boundaries "
            "yourself, take them from the batch."
        )


class Weights:
    """What each token's prediction counts for. FSDP and DeepSpeed would round a bare tensor."""

    def __init__(self, shifted: Tensor) -> None:
        self.shifted = shifted


class WeightedLabels(Tensor):
    """Labels that can be moved, shifted and counted, but from which no plain loss can be made."""

    # The same numbers. A compiled graph can take no subclass as its input.
    plain: Tensor

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        given = tree_leaves((args, kwargs))
        # A loss brings labels and logits together. Triton kernels, such as Liger's, take addresses.
        if function is Tensor.data_ptr or any(map(_holds_scores, given)):
            raise UsageError(
                "This loss would ignore the batch's loss weights. Call packprep.prepare(model) and "
                "use the model's own loss, without label smoothing or a fused loss. A loss of your "
                "own takes labels=None, and then batch.labels and batch.loss_weights."
            )
        args, kwargs = tree_map(unguarded, (args, kwargs or {}))
        result = function(*args, **kwargs)
        return guarded(result) if type(result) is Tensor and result.dtype == torch.int64 else result

    def __reduce_ex__(self, protocol: Any) -> tuple:
        return guarded, (self.plain,)


def guarded(labels: Tensor) -> Tensor:
    own = labels.as_subclass(WeightedLabels)
    own.plain = labels
    return own


def unguarded(labels: Any) -> Any:
    return labels.plain if isinstance(labels, WeightedLabels) else labels


def _holds_scores(value: Any) -> bool:
    return isinstance(value, Tensor) and unguarded(value).is_floating_point()
