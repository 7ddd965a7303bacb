"""Completions, chats and pairs: each is encoded whole, and its trained text becomes a mask."""

import datetime
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from packprep.errors import RecordError
from packprep.formats.columns import DESIRABLE, IMAGE_IDS, LOSS_MASK, LOSS_WEIGHTS
from packprep.formats.segments import starts_of
from packprep.pipeline.accounting.notices import TYPED_CONTROLS
from packprep.pipeline.accounting.problems import Problem, Problems
from packprep.pipeline.documents.document import Documents
from packprep.pipeline.kinds.masks import mask_tokens
from packprep.pipeline.kinds.recipe import Recipe
from packprep.pipeline.kinds.unread import Unread
from packprep.pipeline.options import Options
from packprep.pipeline.readers.base import Unreadable
from packprep.pipeline.runtime.confine import confined
from packprep.pipeline.runtime.work import fingerprint
from packprep.pipeline.shapes.content import strings_in
from packprep.pipeline.shapes.detect import Shape
from packprep.pipeline.shapes.example import Example
from packprep.pipeline.shapes.forms import OWN_TOOLS
from packprep.pipeline.shapes.parse import Parser
from packprep.pipeline.tokenizing.encoder import Encoder
from packprep.pipeline.tokenizing.tokens import Tokens
from packprep.pipeline.tokenizing.words import HUGE_WORD

if TYPE_CHECKING:
    from packprep.pipeline.chat.batch import Outcome
    from packprep.pipeline.chat.rendered import Rendered
    from packprep.pipeline.kinds.images import BatchImages

_UNANSWERED = "the field {!r} is empty, where an answer should be"
_UNASKED = "the field {!r} is empty, where the user's message should be"


def encode_tuning(
    values: list[Any], shape: Shape, encoder: Encoder, recipe: Recipe, unread: Unread
) -> Documents:
    parser, examples, rendered = Parser(shape), {}, []
    records, counts, desirable, unusable = [], [], [], {}
    notes: Counter[str] = Counter()
    problems: Problems = {}
    images, pictures = _images(shape, encoder, recipe), []
    for index, value in enumerate(values):
        try:
            if isinstance(value, Unreadable):
                raise RecordError(value.cause)
            example = parser.parse(value)
            if images:
                images.place(example)
            elif example.images or example.listed_images:
                raise RecordError(f"the record has images. {recipe.why_no_images}")
            examples[index] = example
        except RecordError as error:
            unusable[index] = str(error)
    for index, outcome in _render(examples, shape, recipe, encoder.controls.tokens).items():
        try:
            if isinstance(outcome, str):
                raise RecordError(outcome)
            example, (sides, read) = examples[index], outcome
            for side in sides:
                if encoder.refuses(side.text):
                    raise RecordError(HUGE_WORD)
            if example.unread or example.passed_on:
                texts = [side.text for side in sides]
                unread.add(index, _left_unread(example, texts, read), texts)
            if images:
                own = images.write_out(example, sides)
            incomplete = example.unanswered or example.unasked
            if incomplete or example.notes or any(map(_has_remarks, sides)):
                notes.update(_notes(example, sides))
                for problem in _problems(example, sides, recipe.options):
                    problems.setdefault(problem, []).append(index)
        except RecordError as error:
            unusable[index] = str(error)
            continue
        rendered += sides
        if images:
            pictures += own
        records.append(index)
        counts.append(len(sides))
        desirable += [example.desirable] * len(sides)

    parsed = recipe.options.special_tokens == "parse" and not shape.templated
    ended = encoder.have_ended([side.text for side in rendered]) if parsed else None
    masked = mask_tokens(rendered, encoder, not shape.templated, led=bool(images), ended=ended)
    columns = {}
    if images:
        masked, columns[IMAGE_IDS.name] = images.repeat(masked, pictures)
    columns[LOSS_MASK.name] = masked.mask
    if masked.weights is not None:
        columns[LOSS_WEIGHTS.name] = masked.weights
    if shape.labelled:
        columns[DESIRABLE.name] = np.array(desirable, bool)
    return Documents(
        kind=shape.kind,
        tokens=masked.tokens,
        records=np.array(records, np.int64),
        sequence_counts=np.array(counts, np.int64),
        columns=columns,
        prompt_length=masked.prompt_length,
        turn_ends=masked.turn_ends,
        prompt_ids=_prompt_ids(rendered, counts, encoder, led=bool(images) or not shape.templated),
        read_image=images.read if images else Documents.read_image,
        apart=shape.kind == "chat" and not shape.grouped and max(counts, default=1) > 1,
        unusable=unusable,
        problems=problems,
        notes=notes,
    )


def _prompt_ids(
    rendered: list["Rendered"], counts: list[int], encoder: Encoder, led: bool
) -> Callable[[int], np.ndarray]:
    """Within the whole text, a prompt's last token may depend on the answer."""

    @cache
    def of_all() -> Tokens:
        firsts = (rendered[at] for at in starts_of(np.array(counts, np.int64)).tolist())
        tokens = encoder.encode([own.text[: own.prompt_end] for own in firsts], parse=True)
        return encoder.lead(tokens, encoder.leads(tokens, (tokens.lengths > 0) & led))

    return lambda doc: of_all()[doc]


def _images(shape: Shape, encoder: Encoder, recipe: Recipe) -> "BatchImages | None":
    if not shape.takes_images:
        return None
    from packprep.pipeline.kinds.images import BatchImages  # It loads transformers.

    return BatchImages(shape, encoder, recipe)


def _left_unread(
    example: Example, texts: list[str], read: Collection[str]
) -> list[tuple[str, Any]]:
    """A key that went to the template was read if that mentions it, and wrote any text of it."""
    found, chat = list(example.unread), example.sides[0]
    for name, value in example.passed_on:
        key = name.rpartition(".")[2]
        # These reach every template in one way or another, unless the record has tools too.
        if key == OWN_TOOLS and getattr(chat, "tools", None) is None:
            continue
        is_variable = key in (example.variables or ())
        written = is_variable or all(any(s in text for text in texts) for s in strings_in(value))
        if not (key in read and written):
            found.append((name, value))
    return found


def _has_remarks(side: "Rendered") -> bool:
    return bool(side.notes or side.losses or side.literals)


def _notes(example: Example, sides: list["Rendered"]) -> list[str]:
    notes = [*example.notes, *(note for side in sides for note in side.notes)]
    notes += [TYPED_CONTROLS for side in sides if side.literals]
    if example.grouped:  # A rollout may well be empty, and its group is still of use.
        notes += [_UNANSWERED.format(name) for name in example.unanswered]
    return list(dict.fromkeys(notes))


def _problems(example: Example, sides: list["Rendered"], options: Options) -> list[Problem]:
    found = [Problem(loss.what, loss.fix) for side in sides for loss in side.losses]
    if options.train_on != "all" and not example.grouped:
        found += [Problem(_UNANSWERED.format(n), "Fill it in") for n in example.unanswered]
    if not example.images:  # An image may be all that the user sends.
        found += [Problem(_UNASKED.format(name), "Fill it in") for name in example.unasked]
    return list(dict.fromkeys(found))


def _render(
    examples: dict[int, Example], shape: Shape, recipe: Recipe, controls: list[str]
) -> "dict[int, Outcome]":
    # Jinja is slow to import, and plain text has no need of it.
    from packprep.pipeline.chat.batch import render_all
    from packprep.pipeline.chat.renderer import Renderer

    make = partial(
        Renderer,
        recipe.templates,
        recipe.named_tokens,
        [] if recipe.options.special_tokens == "parse" else controls,
        recipe.options.template_vars,
        datetime.date.fromisoformat(recipe.options.template_date),
        recipe.options.train_on,
        recipe.options.empty_thinking,
        shape.takes_images,
    )
    if shape.takes_images:  # Their bytes need not go to another process.
        examples = {i: replace(own, images=(), listed_images=()) for i, own in examples.items()}
    skip = recipe.options.on_bad_record == "skip"
    render = partial(render_all, examples, fingerprint(recipe), make, skip)
    return confined(render) if shape.templated else render()
