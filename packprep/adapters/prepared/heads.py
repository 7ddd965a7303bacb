"""What lies around the text model: a head that drops the boundaries, or pools across them.

These replace the model's `forward`. Hooks would not do, since older PEFT calls that directly.
"""

from typing import Any

import torch
from torch import Tensor

from packprep.adapters.prepared.boundaries import Preparation
from packprep.adapters.transformers_guards import unguarded
from packprep.adapters.transformers_part import KEYWORD
from packprep.errors import UsageError

# Their classifiers read the first token, or for ModernBERT perhaps the mean.
_ENCODERS = {"bert", "camembert", "distilbert", "electra", "modernbert", "roberta", "xlm-roberta"}


def has_head(model: Any, *endings: str) -> bool:
    return any(kind.__name__.endswith(endings) for kind in type(model).__mro__)


def is_classifier(model: Any) -> bool:
    return has_head(model, "ForSequenceClassification")


def pooling_is_known(model: Any) -> bool:
    return hasattr(model, "score") or model.config.model_type in _ENCODERS


class Head:
    """Reads the boundaries before the model can drop them, as Mamba does."""

    def __init__(self, model: Any, preparation: Preparation) -> None:
        self.model, self.preparation = model, preparation
        self.__wrapped__ = model.forward  # Trainer and `generate` read its signature.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if args and args[0] is self.model:  # accelerate binds it as a method when it unwraps.
            args = args[1:]
        self.preparation.opened = None  # A call that failed halfway may have left its own.
        self.preparation.read(self.__wrapped__, args, kwargs, isinstance(self, Classifier))
        self.preparation.read_by_head = True
        try:
            return self.run(args, kwargs)
        finally:
            self.preparation.read_by_head = False

    def run(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        return self.__wrapped__(*args, **kwargs)


class Classifier(Head):
    """Gives logits of [S, labels]: a row for every segment, even one of padding."""

    def __init__(self, model: Any, text: Any, preparation: Preparation) -> None:
        super().__init__(model, preparation)
        self.hidden: Tensor | None = None
        text.register_forward_hook(self._after_text)

    def run(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        if KEYWORD in kwargs:
            raise UsageError("A classifier needs whole segments. Use no context parallelism.")
        if (boundaries := self.preparation.boundaries) is None:
            return super().run(args, kwargs)
        ids = unguarded(args[0] if args else kwargs.get("input_ids"))
        # A batch's own labels are next tokens, which mean nothing to a classifier.
        labels = unguarded(kwargs.pop("labels", None))
        if ids is None or (labels is not None and labels.shape != ids.shape):
            raise UsageError(
                "On a packed batch a classifier takes input_ids and no labels, since it cannot "
                "tell which segments are padding. Take your loss from logits[batch.doc_ids >= 0]."
            )
        as_tuple = kwargs.get("return_dict") is False
        output = super().run(args, kwargs | {"attention_mask": None, "return_dict": True})
        hidden, self.hidden = self.hidden, None
        if hidden is not None:
            ids, config = ids.flatten(), self.model.config
            if (keys := boundaries.keys) is None:
                last = _last_tokens(ids, boundaries.cu_seqlens, config)
            else:
                places = keys.places.clamp(max=len(ids) - 1)
                last = places[_last_tokens(ids[places], keys.bounds, config)]
            output.logits = self.model.score(hidden.flatten(0, 1)[last.to(hidden.device)])
        return output.to_tuple() if as_tuple else output

    def _after_text(self, text: Any, args: tuple, output: Any) -> None:
        boundaries = self.preparation.boundaries
        if boundaries is None or not self.preparation.read_by_head:
            return
        if text.config.model_type not in _ENCODERS:
            self.hidden = output.last_hidden_state
            return
        # The head then sees each segment as a row of one token.
        hidden = output.last_hidden_state.flatten(0, 1)
        bounds = boundaries.cu_seqlens.to(hidden.device).long()
        if getattr(text.config, "classifier_pooling", None) == "mean":
            sums = torch.segment_reduce(hidden.float(), "sum", offsets=bounds)
            pooled = (sums / bounds.diff().clamp(min=1)[:, None]).to(hidden.dtype)
        else:
            pooled = hidden[bounds[:-1].clamp(max=len(hidden) - 1)]
        output.last_hidden_state = pooled[:, None]
        if getattr(text, "pooler", None) is not None:
            output.pooler_output = text.pooler(pooled[:, None])


def _last_tokens(ids: Tensor, cu_seqlens: Tensor, config: Any) -> Tensor:
    """As in transformers, each segment's last token that is not the pad id, or else its first."""
    places, pad_id = (
        torch.arange(len(ids), device=ids.device),
        config.get_text_config().pad_token_id,
    )
    if pad_id is not None:
        places = (places * (ids != pad_id)).cummax(0).values
    return torch.maximum(places[cu_seqlens[1:] - 1], cu_seqlens[:-1]).clamp(max=len(ids) - 1)
