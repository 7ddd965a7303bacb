"""The model that scores: loading it, making sure that it suits the data, and identifying it."""

import json
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from packprep.errors import PackprepError
from packprep.formats.columns import IMAGES, ScoringModel
from packprep.loader.batch import PackedBatch
from packprep.loader.rows import StoredRows
from packprep.models.check import check_fit
from packprep.models.loading import load_model
from packprep.models.prepare import find_models, prepare
from packprep.models.scoring import token_logprobs
from packprep.models.vocabulary import load_model_tokenizer
from packprep.pipeline.progress import Observer
from packprep.storage.checksum import as_checksum

# These entries of a config say where it came from, and not what the model computes.
_ORIGIN_KEYS = {"_name_or_path", "base_model_name_or_path", "transformers_version", "peft_version"}


class Scorer(NamedTuple):
    """A prepared model, and what the manifest will record of it."""

    model: Any
    record: ScoringModel

    def score(self, batch: PackedBatch) -> np.ndarray:
        """Returns a float32 for each of the batch's tokens."""
        with torch.no_grad():
            logprobs = token_logprobs(self.model, batch.to(self.model.device))
        if not logprobs.isfinite().all():
            wider = "" if self.record.dtype == "float32" else ", or try --dtype float32"
            raise PackprepError(
                f"{self.record.name} gives log-probabilities that are not finite in "
                f"{self.record.dtype}. Check its weights{wider}."
            )
        return logprobs.float().cpu().numpy()


def load_scorer(
    name: str, dtype: str | None, sources: list[StoredRows], observer: Observer
) -> Scorer:
    """Raises unless the model can score these datasets."""
    # A GPU's fused kernels need the 16 bits that most models are saved in. A CPU is slower in them.
    dtype = dtype or ("auto" if torch.cuda.is_available() else "float32")
    has_images = any(IMAGES in source.layout.features for source in sources)
    model, missing_weights = load_model(name, None, dtype, has_images)
    top, _ = find_models(model)
    if not top.can_generate():
        raise PackprepError(
            f"{name} is a {type(top).__name__}, which does not predict next tokens. Give a causal "
            "language model."
        )
    if missing_weights:
        raise PackprepError(
            f"{name} lacks {len(missing_weights):,} of the weights of a {type(top).__name__}, such "
            f"as {missing_weights[0]}, so its scores would be wrong. Give a complete language "
            "model. Merge an adapter that was made for another class into its base."
        )

    tokenizer = load_model_tokenizer(name)
    notes = []
    for source in sources:
        report = check_fit(model, source, tokenizer)
        if report.problems:
            raise PackprepError(f"{name} cannot score {source.path}: {report.problems[0]}")
        notes += report.notes
    for note in dict.fromkeys(notes):
        observer.warn(note)

    record = ScoringModel(name, str(top.dtype).removeprefix("torch."), _compute_checksum(model))
    return Scorer(prepare(model, check_tokenizer=tokenizer is None), record)


def _compute_checksum(model: Any) -> str:
    """A name is no proof, since a folder or a Hub repository may get new weights at any time.

    A new release of transformers or PEFT may write the config otherwise, and so change this too.
    """
    digest = xxhash.xxh3_128()
    adapters = getattr(model, "peft_config", {}).values()
    for config in (model.config.to_diff_dict(), *(adapter.to_dict() for adapter in adapters)):
        settings = {key: value for key, value in config.items() if key not in _ORIGIN_KEYS}
        # An adapter's target modules are a set.
        digest.update(json.dumps(settings, sort_keys=True, default=sorted).encode())
    for weights in model.state_dict().values():
        digest.update(weights.cpu().flatten().view(torch.uint8).numpy().data)
    return as_checksum(digest)
