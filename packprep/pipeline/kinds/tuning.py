"""Completions, chats and pairs: each is encoded whole, and its trained text becomes a mask."""

import datetime
from collections import Counter
from typing import TYPE_CHECKING, Any

import numpy as np

from packprep.errors import RecordError
from packprep.formats.columns import DESIRABLE, LOSS_MASK
from packprep.formats.segments import ranges
from packprep.pipeline.accounting.notices import TYPED_CONTROLS
from packprep.pipeline.documents.document import Documents
from packprep.pipeline.kinds.recipe import Recipe
from packprep.pipeline.readers.base import Unreadable
from packprep.pipeline.runtime.tasks import keep
from packprep.pipeline.runtime.work import fingerprint
from packprep.pipeline.shapes.detect import Shape
from packprep.pipeline.shapes.parse import parse
from packprep.pipeline.tokenizing.encoder import Encoder
from packprep.pipeline.tokenizing.places import encode_with_places

if TYPE_CHECKING:
    from packprep.pipeline.chat.rendered import Rendered
    from packprep.pipeline.chat.renderer import Renderer


def encode_tuning(values: list[Any], shape: Shape, encoder: Encoder, recipe: Recipe) -> Documents:
    renderer = keep(
        "renderer", fingerprint(recipe), lambda: _renderer(recipe, encoder.controls.tokens)
    )
    rendered: list[Rendered] = []
    records, counts, desirable, unusable = [], [], [], {}
    notes: Counter[str] = Counter()
    for index, value in enumerate(values):
        try:
            if isinstance(value, Unreadable):
                raise RecordError(value.cause)
            example = parse(shape, value)
            sides = renderer.render(example)
        except RecordError as error:
            unusable[index] = str(error)
            continue
        rendered += sides
        records.append(index)
        counts.append(len(sides))
        desirable += [example.desirable] * len(sides)
        if sides[0].notes or sides[0].literals or sides[-1].notes or sides[-1].literals:
            typed = [TYPED_CONTROLS for side in sides if side.literals]
            notes.update({*typed, *sides[0].notes, *sides[-1].notes})

    places = [r.places for r in rendered]
    found = encode_with_places(
        encoder, [r.text for r in rendered], [r.literals for r in rendered], places
    )
    plain = not shape.templated
    framed = (found.tokens.lengths > 0) & plain
    tokens = encoder.frame(found.tokens, framed)
    lead = encoder.lead * framed

    spans = np.fromiter((r.span_count for r in rendered), np.int64, len(rendered))
    firsts = np.cumsum([0, *map(len, places)])
    owner = np.repeat(np.arange(len(rendered)), spans)
    opening = firsts[owner] + 2 * ranges(np.zeros_like(spans), spans)
    # A token that overlaps a span is trained, and so is the EOS after a completion.
    base = (tokens.bounds[:-1] + lead)[owner]
    starts = base + found.ended[opening]
    stops = tokens.bounds[1:][owner] if plain else base + found.started[opening + 1]
    prompts = firsts[:-1] + 2 * spans

    def turn_ends(sequence: int) -> list[int]:
        return [] if plain else found.started[prompts[sequence] + 1 : firsts[sequence + 1]].tolist()

    columns = {LOSS_MASK.name: _mask(starts, stops, len(tokens.ids))}
    if shape.labelled:
        columns[DESIRABLE.name] = np.array(desirable, bool)
    return Documents(
        kind=shape.kind,
        tokens=tokens,
        records=np.array(records, np.int64),
        sequence_counts=np.array(counts, np.int64),
        columns=columns,
        prompt_length=lambda sequence: int(lead[sequence] + found.ended[prompts[sequence]]),
        turn_ends=turn_ends,
        unusable=unusable,
        notes=notes,
    )


def _mask(starts: np.ndarray, stops: np.ndarray, size: int) -> np.ndarray:
    # Two spans may share a token, which would make the edges step back.
    edges = np.maximum.accumulate(np.r_[0, np.stack([starts, stops], axis=1).ravel(), size])
    return np.repeat(np.arange(len(edges) - 1) % 2 == 1, np.diff(edges))


def _renderer(recipe: Recipe, controls: list[str]) -> "Renderer":
    # Jinja is slow to import, and plain text has no need of it.
    from packprep.pipeline.chat.renderer import Renderer

    return Renderer(
        recipe.templates,
        recipe.named_tokens,
        controls if recipe.options.special_tokens == "text" else [],
        recipe.options.template_vars,
        datetime.date.fromisoformat(recipe.options.template_date),
        recipe.options.train_on,
    )
