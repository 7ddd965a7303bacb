"""`prepare`: makes a transformers model safe for packed batches, or says why it cannot.

A model is judged by its structure, and whatever is not recognised is refused.
"""

import copy
import inspect
import math
import sys
from functools import partial
from importlib import import_module
from typing import Any, TypeVar

from torch import nn

from packprep.adapters.guards import unguard_inputs
from packprep.attention.backends import check_backend
from packprep.errors import UsageError
from packprep.models.attention import (
    ATTENTION_NAME,
    PREPARATION,
    register_attention,
    source_file_of,
)
from packprep.models.heads import ClassifierForward, HeadForward, is_classifier, why_head_is_unsafe
from packprep.models.hooks import Preparation
from packprep.models.loss import prepare_loss
from packprep.models.recurrent import RECURRENT_LAYER_TYPES, find_recurrent_layers, isolate_layer
from packprep.models.rotary import separate_rope_scales, unscaled_length

Model = TypeVar("Model", bound=nn.Module)

# A config's `layer_types` may name these, and the recurrent ones.
_LAYER_TYPES = {
    "attention",
    "full_attention",
    "sliding_attention",
    "chunked_attention",
    "mlp",
    "moe",
}
# These models are unsafe in a way that their structure does not show.
_UNSAFE_MODEL_TYPES = {
    "blt": "it groups and hashes neighbouring tokens",
    "doge": "it changes its mask itself",
    "esm": "it scales embeddings by a statistic of the whole row",
    "git": "it changes its mask itself",
    "layoutlm": "it changes its mask itself",
    "mobilebert": "its embeddings take in the neighbouring tokens",
    "paligemma": "it changes its mask itself",
}


def prepare(model: Model, backend: str = "auto", *, check_tokenizer: bool = True) -> Model:
    """Makes a model treat each segment of a packed batch as if it were alone, or says why not.

    It changes the model in place and returns it. The weights and the saved files stay the same.
    Packed batches ignore its `attn_implementation`, and others run on "sdpa" or "eager".

    model: a transformers language model, vision-language model or sequence classifier, perhaps
        under PEFT.
    backend: the attention kernel, as in `varlen_attention`.
    check_tokenizer: whether to refuse a dataset whose tokenizer is not the one that the model was
        loaded with. Switch it off if you have given the model another.
    """
    check_backend(backend)
    top, text = find_models(model)
    if not hasattr(text, PREPARATION):
        reason = _why_model_is_unsafe(model, top) or _why_layers_are_unsafe(top, text)
        if reason:
            raise UsageError(
                f"{type(top).__name__} cannot be made safe for packed batches: {reason}. "
                "Train it on padded batches, or choose another model."
            )
        _copy_configs(model)
        _add_hooks(top, text)
    preparation = getattr(text, PREPARATION)
    preparation.backend = backend
    preparation.check_tokenizer = check_tokenizer
    preparation.model_name = top.name_or_path
    run_hooks_under_peft(model)
    register_attention()
    # This corrects Trainer's evaluation and resuming, which a collator may come too late to do.
    import_module("packprep.trainers.transformers")
    # Given as a dict, the name does not spread to a vision tower's config within this one.
    text.config._attn_implementation = {"": ATTENTION_NAME}
    return model


def find_models(model: Any) -> tuple[Any, Any]:
    """The transformers model inside any wrappers, and its part that runs the layers of text.

    For a Llama under PEFT, those are the `LlamaForCausalLM` and the `LlamaModel`.
    """
    from transformers import PreTrainedModel

    modules = model.modules() if isinstance(model, nn.Module) else ()
    outermost_first = [module for module in modules if isinstance(module, PreTrainedModel)]
    if not outermost_first:
        raise UsageError(
            f"prepare takes a loaded transformers model, not a {type(model).__name__}. A model of "
            "your own can call packprep.varlen_attention."
        )
    top = outermost_first[0]
    try:
        embeddings = top.get_input_embeddings()
    except NotImplementedError:
        embeddings = None
    for candidate in reversed(outermost_first):
        if embeddings in candidate.modules():
            return top, candidate
    raise UsageError(f"{type(top).__name__} takes no token ids. Give a language model.")


def prepared_backend(model: nn.Module) -> str | None:
    """The `backend` that the model was prepared with, or None if it is not prepared."""
    for module in model.modules():
        if hasattr(module, PREPARATION):
            return getattr(module, PREPARATION).backend
    return None


def sharing_limit(model: nn.Module) -> float:
    """The longest sequence with which the model can share prefixes. It may be 0, or infinite."""
    _, text = find_models(model)
    if not all(getattr(part, "is_causal", True) for part in (text.config, *text.modules())):
        return 0
    chunk_size = getattr(text.config, "attention_chunk_size", None)
    return min(unscaled_length(text.config) or math.inf, chunk_size or math.inf)


def run_hooks_under_peft(model: nn.Module) -> None:
    """Older versions of PEFT call the `forward` of the model within, which skips its hooks."""
    peft = sys.modules.get("peft")
    if peft is None or tuple(map(int, peft.__version__.split(".")[:2])) >= (0, 22):
        return
    base_tuner = peft.tuners.tuners_utils.BaseTuner
    for module in model.modules():
        if type(module).forward is base_tuner.forward:
            vars(module).setdefault("forward", partial(_call_tuned_model, module))
            return


def _call_tuned_model(tuner: Any, *args: Any, **kwargs: Any) -> Any:
    return tuner.model(*args, **kwargs)


def _copy_configs(model: nn.Module) -> None:
    """Models made from one config share it, and it is the config that names the attention."""
    from transformers import PreTrainedConfig

    copies: dict[int, Any] = {}  # With one memo, modules that shared a config share its copy.
    for module in model.modules():
        for name, value in vars(module).items():
            if isinstance(value, PreTrainedConfig):
                vars(module)[name] = copy.deepcopy(value, copies)


def _add_hooks(top: Any, text: Any) -> None:
    recurrent_layers = find_recurrent_layers(text)
    preparation = Preparation(has_recurrent_layers=bool(recurrent_layers))
    for module in text.modules():
        setattr(module, PREPARATION, preparation)

    base = top.base_model
    if base is not text and hasattr(base, "get_image_features"):
        base.register_forward_pre_hook(preparation.before_multimodal, with_kwargs=True)
    text.register_forward_pre_hook(preparation.before_text, with_kwargs=True)
    if inspect.getfullargspec(inspect.unwrap(text.forward)).varkw:
        text.register_forward_pre_hook(preparation.pass_boundaries_on, with_kwargs=True)
    text.register_forward_hook(preparation.after_text)
    text.get_input_embeddings().register_forward_pre_hook(_unguard_ids, with_kwargs=True)

    for layer in recurrent_layers:
        isolate_layer(layer, preparation)
    separate_rope_scales(text, preparation)
    prepare_loss(top)
    if is_classifier(top):
        top.forward = ClassifierForward(top, text, preparation)
    elif top is not text and not _attention_layers(text):
        top.forward = HeadForward(top, preparation)


def _unguard_ids(embedding: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict]:
    """Some trainers embed the ids themselves, before they call the model."""
    return unguard_inputs(args, kwargs)


def _why_model_is_unsafe(model: Any, top: Any) -> str | None:
    import transformers

    if int(transformers.__version__.split(".")[0]) < 5:
        return f"prepare needs transformers 5, and this is {transformers.__version__}"
    if top.config.model_type in _UNSAFE_MODEL_TYPES:
        return _UNSAFE_MODEL_TYPES[top.config.model_type]
    if top.config.is_encoder_decoder:
        return "it is an encoder-decoder"
    if any(config.is_prompt_learning for config in getattr(model, "peft_config", {}).values()):
        return "prompt tuning puts its tokens before the whole batch, where LoRA would work"
    return why_head_is_unsafe(top)


def _why_layers_are_unsafe(top: Any, text: Any) -> str | None:
    import transformers

    config, recurrent_layers = text.config, find_recurrent_layers(text)
    isolated = {module for layer in recurrent_layers for module in layer.modules()}
    for name, module in text.named_modules():
        if isinstance(module, nn.Conv1d | nn.RNNBase) and module not in isolated:
            return f"its layer {name} mixes tokens in a way that packprep does not know"
    unknown_types = set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES
    if recurrent_layers:
        unknown_types -= RECURRENT_LAYER_TYPES
    if unknown_types:
        return f"packprep does not know its {min(unknown_types)} layers"

    attention_layers = _attention_layers(text)
    if not attention_layers:
        return None if recurrent_layers else "packprep does not know how it mixes tokens"
    if config.model_type == "gemma2" and getattr(config, "use_bidirectional_attention", False):
        return "its layers attend both ways, and its mask one way"
    if getattr(config, "alibi", False):
        return "it adds ALiBi to its mask"
    if not all(map(_takes_backend, attention_layers)) or hasattr(text, "_update_causal_mask"):
        version = transformers.__version__
        return f"under transformers {version} it computes attention or its mask itself"
    for model in (top, text):
        if "position_ids" not in inspect.signature(type(model).forward).parameters:
            return "it takes no position_ids"
    return None


def _attention_layers(text: nn.Module) -> list[nn.Module]:
    return [module for module in text.modules() if type(module).__name__.endswith("Attention")]


def _takes_backend(attention: nn.Module) -> bool:
    """A layer can call a backend only if its source file imports transformers' table of them."""
    return hasattr(source_file_of(attention), "ALL_ATTENTION_FUNCTIONS")
