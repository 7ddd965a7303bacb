"""Images in a prepared model: each segment's are treated as if the segment were alone.

A vision-language model puts the images' features in place of their tokens, and then runs its text
model. That needs no boundaries, but three things need care:

    positions   Qwen numbers tokens in time, height and width, which must restart in each segment.
    attention   In Gemma 3, an image's tokens see each other both ways.
    no images   A rank whose batch has none must still give the vision tower gradients.

An image in a shared prefix is in the batch once, and must lie wholly within that prefix.

A model needs `get_image_features`, and an `image_token_id` in its config.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from packprep.errors import UsageError
from packprep.formats.segments import ranges
from packprep.images.families import FAMILIES


class TwoWayImages(NamedTuple):
    """Image tokens that see all of their image, and whatever precedes it in their segment.

    Attention runs a second time for them, with each image as a segment:

        tokens         a X X b | c Y Y
        query_places     1 2   |   5 6        query_bounds   0 2 4
        key_places     0 1 2   | 4 5 6        key_bounds     0 3 6
    """

    query_places: Tensor
    query_bounds: Tensor
    key_places: Tensor
    key_bounds: Tensor


def require_family(model: Any, family: str) -> None:
    """Refuses a model that writes an image's tokens in another way than the dataset's family."""
    model_family = FAMILIES.get(model.config.model_type)
    if model_family is None or model_family.text is not FAMILIES[family].text:
        raise wrong_model_error(model, family)


def wrong_model_error(model: Any, family: str) -> UsageError:
    """The error for a model that cannot take this family's images."""
    return UsageError(
        f"This batch's images are for a {family} model, and {type(model).__name__} cannot "
        "take them. Load the model that the dataset was built for, with "
        "AutoModelForImageTextToText, and call it whole."
    )


@torch.compiler.disable
def restart_image_positions(
    model: Any, arguments: dict[str, Any], cu_seqlens: Tensor, keys: Any
) -> None:
    """Gives the call positions in time, height and width that start from 0 in each segment.

    `Preparation.before_multimodal` calls this. `prepare` adds that hook only to a model that has
    `get_image_features`, and one without `get_rope_index` needs no such positions.

    transformers numbers the batch as one sequence. A segment starts with text, which has the same
    position on all three planes, so subtracting its first position restarts it:

        tokens    a <img> <img> | b <img> <img>      two images that are 1 high and 2 wide
        width     0   1     2   | 3   4     5        from transformers
        width     0   1     2   | 0   1     2        restarted

    With shared prefixes, a segment goes on from the largest position in its prefix instead. `keys`
    is then the batch's `SegmentKeys`, which prefixes/keys.py explains.

    The result is [4, 1, T]: the plain positions, then time, height and width. A batch without
    images keeps the four equal planes that adapters/transformers.py gave it.
    """
    if not hasattr(model, "get_rope_index"):
        return
    ids = arguments["input_ids"]
    is_image = ids == model.config.image_token_id
    planes = model.get_rope_index(
        ids, mm_token_type_ids=is_image.int(), image_grid_thw=arguments["image_grid_thw"]
    )[0]
    bounds = cu_seqlens.to(ids.device).long()
    segment_starts = bounds[:-1].repeat_interleave(bounds.diff())
    text_plane = arguments["position_ids"].view(-1, *ids.shape)[:1]
    planes = planes - planes[..., segment_starts]
    if keys is not None:
        places = keys.places.to(ids.device)
        spans = zip(pairwise(bounds.tolist()), pairwise(keys.bounds.tolist()), strict=True)
        for (start, stop), (first_key, end_of_keys) in spans:
            prefix = places[first_key : end_of_keys - (stop - start)]
            if len(prefix):  # It lies in earlier segments, whose positions are final.
                planes[..., start:stop] += planes[..., prefix].max() + 1
    arguments["position_ids"] = torch.cat([text_plane, planes])


@torch.compiler.disable
def find_two_way_images(
    model: Any, family: str, ids: Tensor, cu_seqlens: Tensor, keys: Any
) -> TwoWayImages | None:
    """Where the images lie among `ids`. Returns None for a family that attends causally to them."""
    if not FAMILIES[family].two_way:
        return None
    is_image = ids[0] == model.config.image_token_id
    edges = functional.pad(is_image.int(), (1, 1)).diff().nonzero()
    image_starts, image_ends = edges.view(-1, 2).T.contiguous()
    bounds = cu_seqlens.to(ids.device).long()
    segments = torch.searchsorted(bounds, image_starts, right=True) - 1
    key_bounds = bounds if keys is None else keys.bounds.to(bounds)
    # A segment's last token is its last key, so an image ends as far before the end of both.
    key_ends = key_bounds[segments + 1] - (bounds[segments + 1] - image_ends)
    key_places, image_key_bounds = _join_spans(key_bounds[segments], key_ends)
    if keys is not None:
        key_places = keys.places.to(ids.device)[key_places]
    return TwoWayImages(*_join_spans(image_starts, image_ends), key_places, image_key_bounds)


def _join_spans(starts: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    """The places of all spans end to end, and the bounds between them."""
    lengths = ends - starts
    places = torch.from_numpy(ranges(starts.cpu().numpy(), lengths.cpu().numpy()))
    return places.to(ends.device), functional.pad(lengths.cumsum(0), (1, 0)).int()


@torch.compiler.disable
def remove_blank_image(
    model: Any, family: str, arguments: dict[str, Any], among_ranks: bool
) -> None:
    """Takes out the stand-in that a batch without images carries, since no token is there for it.

    Other ranks would wait for the vision tower's gradients. So among ranks the tower still runs,
    and a zero that depends on its output is added to the embeddings.
    """
    pixels = {name: arguments.pop(name) for name in FAMILIES[family].outputs if name in arguments}
    if not among_ranks:
        return

    @torch.compiler.disable
    def run_tower(embedding: torch.nn.Module, args: tuple, embeddings: Tensor) -> Tensor:
        hook.remove()
        output = model.get_image_features(**pixels, return_dict=True)
        all_features = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        empty_sums = [features[0][:0].sum() for features in all_features]
        return embeddings + torch.stack(empty_sums).sum().to(embeddings)

    # ZeRO-3 needs all ranks to call modules in one order, so this runs where a real image would.
    hook = model.get_input_embeddings().register_forward_hook(run_tower)
