"""Loads the model that `packprep check` names."""

from pathlib import Path
from typing import Any

import torch
import transformers

from packprep.errors import PackprepError


def load_model(name: str, attention: str | None, dtype: str, images: bool) -> Any:
    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise PackprepError(f"{name}: no such folder. Give a model's folder or Hub name.")
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        model = auto_class(config, images).from_pretrained(
            name, attn_implementation=attention, dtype=dtype, trust_remote_code=False
        )
    except Exception as error:  # Each library underneath has errors of its own.
        cause = str(error).strip().partition("\n")[0]
        raise PackprepError(
            f"{name}: cannot load the model ({type(error).__name__}: {cause}). Give the Hub name "
            "or folder of a transformers language model, and an --attention that it supports."
        ) from error
    return model.to("cuda" if torch.cuda.is_available() else "cpu")


def auto_class(config: Any, images: bool = False) -> Any:
    if config.is_encoder_decoder:
        raise ValueError("packed rows do not suit an encoder-decoder")
    kind = type(config)
    if any(name.endswith("ForSequenceClassification") for name in config.architectures or ()):
        return transformers.AutoModelForSequenceClassification
    if kind in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", 0):
        return transformers.AutoModelForMaskedLM
    sees = images and kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not sees:
        return transformers.AutoModelForCausalLM
    return transformers.AutoModelForImageTextToText
