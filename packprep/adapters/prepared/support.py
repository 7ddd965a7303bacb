"""Which models `prepare` can make safe. Whatever it does not recognise is refused."""

import inspect
import sys
from typing import Any

from torch import nn

from packprep.adapters.prepared.heads import has_head, is_classifier, pooling_is_known
from packprep.errors import UsageError

_ATTENTION_LAYERS = {"attention", "full_attention", "sliding_attention", "chunked_attention"}
_TOKEN_LAYERS = {"mlp", "moe"}
_MIXER_LAYERS = {"linear_attention", "mamba", "conv", "hybrid"}
# What the structure of these does not show.
_UNSAFE_TYPES = {
    "blt": "it groups and hashes neighbouring tokens",
    "esm": "it scales embeddings by a statistic of the whole row",
    "mobilebert": "its embeddings take in the neighbouring tokens",
} | dict.fromkeys(("doge", "git", "layoutlm", "paligemma"), "it changes its mask itself")


def check_support(model: Any, top: Any, text: Any, mixers: list[nn.Module]) -> None:
    if reason := _obstacle(model, top, text, mixers):
        raise UsageError(
            f"{type(top).__name__} cannot be made safe for packed batches: {reason}. "
            "Train it on padded batches, or choose another model."
        )


def has_attention(text: nn.Module) -> bool:
    return bool(_attention_layers(text))


def _attention_layers(text: nn.Module) -> list[nn.Module]:
    return [module for module in text.modules() if type(module).__name__.endswith("Attention")]


def _obstacle(model: Any, top: Any, text: Any, mixers: list[nn.Module]) -> str | None:
    import transformers

    version = transformers.__version__
    if int(version.split(".")[0]) < 5:
        return f"prepare needs transformers 5, and this is {version}"
    if top.config.model_type in _UNSAFE_TYPES:
        return _UNSAFE_TYPES[top.config.model_type]
    if top.config.is_encoder_decoder:
        return "it is an encoder-decoder"
    if any(own.is_prompt_learning for own in getattr(model, "peft_config", {}).values()):
        return "prompt tuning puts its tokens before the whole batch, where LoRA would work"
    if is_classifier(top):
        if not pooling_is_known(top):
            return "it is not known which token its classifier reads"
    elif not (
        top.base_model is top
        or top.can_generate()
        or has_head(top, "ForMaskedLM", "ForTokenClassification")
    ):
        return "its head may pool over the whole batch"

    isolated = {module for mixer in mixers for module in mixer.modules()}
    for name, module in text.named_modules():
        if isinstance(module, nn.Conv1d | nn.RNNBase) and module not in isolated:
            return f"its layer {name} mixes tokens in a way that packprep does not know"
    known = _ATTENTION_LAYERS | _TOKEN_LAYERS | (_MIXER_LAYERS if mixers else set())
    if unknown := set(getattr(text.config, "layer_types", None) or ()) - known:
        return f"packprep does not know its {min(unknown)} layers"

    attention = _attention_layers(text)
    if not attention:
        return None if mixers else "packprep does not know how it mixes tokens"
    if text.config.model_type == "gemma2" and getattr(
        text.config, "use_bidirectional_attention", 0
    ):
        return "its layers attend both ways, and its mask one way"
    if getattr(text.config, "alibi", False):
        return "it adds ALiBi to its mask"
    if not all(map(_takes_a_backend, attention)) or hasattr(text, "_update_causal_mask"):
        return f"under transformers {version} it computes attention or its mask itself"
    if not all(
        "position_ids" in inspect.signature(type(m).forward).parameters for m in (top, text)
    ):
        return "it takes no position_ids"
    return None


def _takes_a_backend(attention: nn.Module) -> bool:
    return hasattr(sys.modules[type(attention).__module__], "ALL_ATTENTION_FUNCTIONS")
