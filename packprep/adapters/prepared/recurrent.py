"""Recurrent and convolution layers, which would carry state from one segment into the next.

If a layer's kernels prove that they honour boundaries, they get them. Otherwise the layer runs on
the segments as rows of their own, grouped by length. It is causal, so what pads a row is harmless.

    [a a a a b c c c d]    ->    [a a a a]    [b]
                                 [c c c .]    [d]
"""

import re
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from packprep.adapters.prepared.boundaries import Boundaries, Preparation
from packprep.parallel.groups import has_process_group

_MIXER = re.compile(r"(Mixer|MambaLayer|GatedDeltaNet|ShortConv)$")
# More groups mean less padding and more calls.
GROUPS = 6
# The trial's boundaries fall inside a kernel's chunks of 64 tokens, and on the edge of one.
_TRIAL_LENGTHS = (13, 9, 1, 7, 34, 8, 3, 5)
_TRIAL_CHANGE = 8


def find_mixers(text: nn.Module) -> list[nn.Module]:
    """The layers that take hidden states alone, and mix them causally along the sequence."""
    named = (module for module in text.modules() if _MIXER.search(type(module).__name__))
    return [module for module in named if _convolutions(module)]


def _convolutions(mixer: nn.Module) -> list[nn.Conv1d]:
    return [module for module in mixer.modules() if isinstance(module, nn.Conv1d)]


class Groups(NamedTuple):
    shapes: list[tuple[int, int]]  # Each group's rows, and their length.
    tokens: Tensor  # For each slot of every group, its token.
    slots: Tensor  # For each token, its slot.


def group_by_length(cu_seqlens: Tensor) -> Groups:
    bounds = np.unique(cu_seqlens.cpu().numpy()).astype(np.int64)
    order = np.argsort(-np.diff(bounds), kind="stable")
    lengths = np.diff(bounds)[order]
    widths = np.full_like(lengths, lengths[0])
    for _ in range(GROUPS - 1):  # Each time, make the cut that saves the most padding.
        ends = np.searchsorted(-widths, -widths, side="right")
        cut = ((widths - lengths) * (ends - np.arange(len(ends)))).argmax()
        widths[cut : ends[cut]] = lengths[cut]
    shapes = [(int((widths == width).sum()), int(width)) for width in np.unique(widths)[::-1]]

    places = np.arange(widths.sum()) - (widths.cumsum() - widths).repeat(widths)
    tokens = bounds[order].repeat(widths) + places.clip(max=lengths.repeat(widths) - 1)
    slots = np.unique(tokens, return_index=True)[1]  # A row is padded with its own last token.
    if has_process_group():  # FSDP may gather weights in each call, so all ranks make as many.
        spare = GROUPS - len(shapes)
        shapes, tokens = shapes + [(1, 1)] * spare, np.pad(tokens, (0, spare))
    return Groups(shapes, *(torch.from_numpy(x).to(cu_seqlens.device) for x in (tokens, slots)))


def kernel_arguments(cu_seqlens: Tensor) -> dict[str, Tensor]:
    """The boundaries as causal-conv1d, mamba-ssm and flash-linear-attention get them."""
    bounds = cu_seqlens.unique_consecutive().int()
    return {"seq_idx": torch.repeat_interleave(bounds.diff())[None].int(), "cu_seq_lens_q": bounds}


class Isolation:
    """The two hooks on one mixer. Its own call runs the first group, and `after` runs the rest.

    A `forward` of ours would be simpler, but `kernelize` replaces that of a mixer.
    """

    def __init__(self, preparation: Preparation) -> None:
        self.preparation = preparation
        self.honoured: dict[tuple, bool] = {}
        self.pending: tuple | None = None

    def __reduce__(self) -> tuple:
        return Isolation, (self.preparation,)

    def attach(self, mixer: nn.Module) -> None:
        mixer.register_forward_pre_hook(self.before, with_kwargs=True)
        mixer.register_forward_hook(self.after, prepend=True)

    @torch.compiler.disable
    def before(self, mixer: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple | None:
        self.pending = None
        if (boundaries := self.preparation.boundaries) is None:
            return None
        hidden = args[0] if args else kwargs["hidden_states"]
        # A mixer picks its kernels by these.
        setting = (hidden.device, hidden.dtype, mixer.training)
        if setting not in self.honoured:
            self.honoured[setting] = honours_boundaries(mixer, hidden)
            torch.clear_autocast_cache()  # Weights that the trial cast would get no gradient.
        if self.honoured[setting] and len(hidden) == 1:
            return (hidden,), dict(_derived(kernel_arguments, boundaries, hidden.device))

        shapes, tokens, slots = _derived(group_by_length, boundaries, hidden.device)
        pieces = hidden.flatten(0, 1).index_select(0, tokens).split([n * w for n, w in shapes])
        first, *rest = (x.unflatten(0, shape) for x, shape in zip(pieces, shapes, strict=True))
        self.pending = rest, slots, hidden.shape[:2]
        return (first,), {}

    @torch.compiler.disable
    def after(self, mixer: nn.Module, args: tuple, first: Tensor) -> Tensor | None:
        if self.pending is None:
            return None
        (rest, slots, shape), self.pending = self.pending, None
        joined = torch.cat([x.flatten(0, 1) for x in (first, *map(mixer.forward, rest))])
        return joined.index_select(0, slots).unflatten(0, shape)


def _derived(function: Any, boundaries: Boundaries, device: torch.device) -> Any:
    if (function, device) not in boundaries.derived:
        boundaries.derived[function, device] = function(boundaries.cu_seqlens.to(device))
    return boundaries.derived[function, device]


@torch.no_grad()
def honours_boundaries(mixer: nn.Module, like: Tensor) -> bool:
    """Tries it, since some kernels and versions take boundaries and silently ignore them.

    Every second segment is changed, and the others must not move by a single bit.
    """
    lengths = torch.tensor(_TRIAL_LENGTHS)
    cu_seqlens = functional.pad(lengths.cumsum(0), (1, 0)).to(like.device)
    changed = (torch.arange(len(lengths)) % 2 == 0).repeat_interleave(lengths)
    generator = torch.Generator().manual_seed(0)
    hidden, noise = torch.randn(2, 1, len(changed), like.shape[-1], generator=generator)
    # The change is large, so that even a state that fades quickly outlasts rounding.
    other_hidden = torch.where(changed[:, None], _TRIAL_CHANGE * noise, hidden)

    def unchanged_outputs(hidden: Tensor, **arguments: Tensor) -> Tensor:
        # All runs draw the same dropout, and training goes on as if none had happened.
        devices = [] if like.is_cpu else [like.device]
        with torch.random.fork_rng(devices, device_type=like.device.type):
            return mixer.forward(hidden.to(like), **arguments)[0].cpu()[~changed]

    arguments = kernel_arguments(cu_seqlens)
    try:
        before = unchanged_outputs(hidden, **arguments)
        after = unchanged_outputs(other_hidden, **arguments)
    except Exception:  # Without its kernels, each version raises something else.
        return False
    # A layer that starts at zero moves under nothing, and so would pass with any kernel.
    leak_would_show = not unchanged_outputs(hidden).equal(unchanged_outputs(other_hidden))
    return leak_would_show and before.equal(after)
