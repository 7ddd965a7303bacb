"""What a vision-language model does with images before its text model runs, for each segment."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from packprep.adapters.transformers_guards import BatchInfo
from packprep.errors import UsageError
from packprep.formats.segments import ranges
from packprep.parallel.groups import has_process_group
from packprep.tensors import Keys
from packprep.vision.families import FAMILIES


class TwoWay(NamedTuple):
    """Gemma 3's image tokens, which see all of their own image and whatever precedes it.

    tokens    a X X b | c Y Y
    queries     1 2   |   5 6
    keys      0 1 2   | 4 5 6
    """

    queries: Tensor
    cu_seqlens: Tensor
    keys: Keys


@torch.compiler.disable
def fit_images(model: Any, info: BatchInfo, kwargs: dict[str, Any]) -> TwoWay | None:
    """Changes `kwargs`, the arguments of the model that joins the images to the text."""
    family, own = FAMILIES[str(info.family)], FAMILIES.get(model.config.model_type)
    if own is None or own.text is not family.text:
        raise cannot_take_images(model, info)
    ids = kwargs["input_ids"]
    if info.blank:
        pixels = {name: kwargs.pop(name) for name in family.outputs if name in kwargs}
        if has_process_group():
            embedded = model.get_input_embeddings()(kwargs.pop("input_ids"))
            kwargs["inputs_embeds"] = embedded + _nothing_of(model, pixels).to(embedded)
        return None
    is_image, bounds = ids == model.config.image_token_id, info.cu_seqlens.to(ids.device).long()
    if hasattr(model, "get_rope_index"):
        # Qwen numbers the whole batch in time, height and width. Each segment must start from 0.
        planes = model.get_rope_index(
            ids, mm_token_type_ids=is_image.int(), image_grid_thw=kwargs["image_grid_thw"]
        )[0]
        planes = planes - planes[..., bounds[:-1].repeat_interleave(bounds.diff())]
        text = kwargs["position_ids"].view(-1, *ids.shape)[:1]
        kwargs["position_ids"] = torch.cat([text, planes])
    return _two_way(is_image[0], bounds) if family.two_way else None


def cannot_take_images(model: Any, info: BatchInfo) -> UsageError:
    return UsageError(
        f"This batch's images are for a {info.family} model, and {type(model).__name__} cannot "
        "take them. Load the model that the dataset was built for, with "
        "AutoModelForImageTextToText, and call it whole."
    )


def _nothing_of(model: Any, pixels: dict[str, Tensor]) -> Tensor:
    """A zero that depends on the vision tower, for whose gradients the other ranks wait."""
    output = model.get_image_features(**pixels, return_dict=True)
    used = (output.pooler_output, *(getattr(output, "deepstack_features", None) or ()))
    return torch.stack([own[0][:0].sum() for own in used]).sum()


def _two_way(is_image: Tensor, bounds: Tensor) -> TwoWay:
    edges = functional.pad(is_image.int(), (1, 1)).diff().nonzero()
    starts, ends = edges.view(-1, 2).T
    firsts = bounds[torch.searchsorted(bounds, starts.contiguous(), right=True) - 1]

    def spans(since: Tensor) -> tuple[Tensor, Tensor]:
        places = torch.from_numpy(ranges(since.cpu().numpy(), (ends - since).cpu().numpy()))
        return places.to(ends.device), functional.pad((ends - since).cumsum(0), (1, 0)).int()

    return TwoWay(*spans(starts), Keys(*spans(firsts)))
