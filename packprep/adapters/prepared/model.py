"""Makes a transformers model safe for packed batches."""

import copy
from importlib import import_module
from typing import Any, TypeVar

from torch import nn

from packprep.adapters.prepared.boundaries import Preparation
from packprep.adapters.prepared.heads import Classifier, Head, is_classifier
from packprep.adapters.prepared.loss import honour_weights, refuse_wrong_losses
from packprep.adapters.prepared.recurrent import Isolation, find_mixers
from packprep.adapters.prepared.rotary import separate_rotary
from packprep.adapters.prepared.support import check_support, has_attention
from packprep.adapters.transformers_attention import NAME, PREPARATION, register_attention
from packprep.adapters.transformers_guards import open_inputs
from packprep.attention.varlen import check_backend
from packprep.errors import UsageError

Model = TypeVar("Model", bound=nn.Module)


def prepare(model: Model, backend: str = "auto", *, check_tokenizer: bool = True) -> Model:
    """Makes a model treat each segment of a packed batch as if it were alone, or says why not.

    It changes the model in place and returns it. The weights and the saved files stay the same.

    model: a transformers language model, vision-language model or sequence classifier, perhaps
        under PEFT.
    backend: the attention kernel, as in `varlen_attention`.
    check_tokenizer: whether to refuse a dataset whose tokenizer is not the one that the model was
        loaded with. Switch it off if you have given the model another.
    """
    check_backend(backend)
    top, text = find_models(model)
    if (preparation := getattr(text, PREPARATION, None)) is None:
        mixers = find_mixers(text)
        check_support(model, top, text, mixers)
        _copy_configs(model)
        preparation = Preparation(recurrent=bool(mixers))
        for module in text.modules():
            setattr(module, PREPARATION, preparation)
        text.register_forward_pre_hook(preparation.enter, with_kwargs=True)
        text.register_forward_hook(preparation.leave)
        if (base := top.base_model) is not text and hasattr(base, "get_image_features"):
            base.register_forward_pre_hook(preparation.enter_multimodal, with_kwargs=True)
        # Some trainers embed the ids themselves, before they call the model.
        text.get_input_embeddings().register_forward_pre_hook(_open_ids, with_kwargs=True)
        honour_weights(top)
        refuse_wrong_losses(top)
        for mixer in mixers:
            Isolation(preparation).attach(mixer)
        separate_rotary(text, preparation)
        if is_classifier(top):
            top.forward = Classifier(top, text, preparation)
        elif top is not text and not has_attention(text):
            top.forward = Head(top, preparation)
    preparation.backend, preparation.check_tokenizer = backend, check_tokenizer
    preparation.model_name = top.name_or_path
    register_attention()
    # This corrects Trainer's evaluation and resuming, which a collator may come too late to do.
    import_module("packprep.trainers.transformers")
    text.config._attn_implementation = {"": NAME}  # Not for a vision tower's config within it.
    return model


def is_prepared(model: nn.Module) -> bool:
    return any(PREPARATION in vars(module) for module in model.modules())


def _open_ids(embedding: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict]:
    return open_inputs(args, kwargs)


def find_models(model: Any) -> tuple[Any, Any]:
    """The transformers model inside any wrappers, and its part that runs the layers of text."""
    from transformers import PreTrainedModel

    modules = model.modules() if isinstance(model, nn.Module) else ()
    found = [module for module in modules if isinstance(module, PreTrainedModel)]
    if not found:
        raise UsageError(
            f"prepare takes a loaded transformers model, not a {type(model).__name__}. A model of "
            "your own can call packprep.varlen_attention."
        )
    try:
        embeddings = found[0].get_input_embeddings()
    except NotImplementedError:
        embeddings = None
    holders = [own for own in found if any(module is embeddings for module in own.modules())]
    if not holders:
        raise UsageError(f"{type(found[0]).__name__} takes no token ids. Give a language model.")
    return found[0], holders[-1]


def _copy_configs(model: nn.Module) -> None:
    """Models made from one config share it, and it is the config that names the attention."""
    from transformers import PreTrainedConfig

    copies: dict[int, Any] = {}
    for module in model.modules():
        for name, value in vars(module).items():
            if isinstance(value, PreTrainedConfig):
                vars(module)[name] = copy.deepcopy(value, copies)
