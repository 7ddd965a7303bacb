"""Makes documents of completions, chats and pairs.

    record --parse.py--> Example --chat/render.py--> RenderedText --chat/mask.py--> tokens and mask

A record that fails at any step becomes unusable, and the rest of its batch goes on.
"""

import datetime
import json
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from packprep.errors import RecordError
from packprep.formats.columns import DESIRABLE, LOSS_MASK, LOSS_WEIGHTS
from packprep.formats.segments import starts_of
from packprep.images.placement import image_tags
from packprep.pipeline.chat.mask import mask_tokens
from packprep.pipeline.chat.render import RenderedExample, Renderer, render_all
from packprep.pipeline.chat.spans import RenderedText
from packprep.pipeline.chat.template import input_variables
from packprep.pipeline.documents.document import Conversion, Documents
from packprep.pipeline.documents.images import BatchImages
from packprep.pipeline.ledger import TYPED_CONTROLS, Problem, Problems
from packprep.pipeline.options import Options
from packprep.pipeline.readers.base import Unreadable
from packprep.pipeline.records.content import find_content
from packprep.pipeline.records.example import Chat, Example, NamedValue, texts_of
from packprep.pipeline.records.fields import decoded_or_same, is_empty, strings_in
from packprep.pipeline.records.forms import MESSAGE_TOOLS_KEY
from packprep.pipeline.records.parse import RecordParser
from packprep.pipeline.records.parts import as_json
from packprep.pipeline.records.shapes import Shape
from packprep.pipeline.records.tools import without_nulls
from packprep.pipeline.records.unread import UnreadValues
from packprep.pipeline.runtime.work import fingerprint
from packprep.pipeline.runtime.workers import run_confined
from packprep.pipeline.tokenize.encoder import HUGE_WORD, Encoder
from packprep.pipeline.tokenize.tokens import Tokens

_UNANSWERED = "the field {!r} is empty, where an answer should be"
_UNASKED = "the field {!r} is empty, where the user's message should be"
_SPELLED_SWITCHES = {"true": True, "false": False, "1": 1, "0": 0}


def encode_tuning(
    records: list[Any], shape: Shape, encoder: Encoder, conversion: Conversion, unread: UnreadValues
) -> Documents:
    """Tokenizes each record's sequences whole, and masks all but their trained text."""
    options = conversion.options
    images = BatchImages(shape, encoder, conversion) if shape.takes_images else None
    examples, unusable = _parse(records, shape, conversion, images)
    if shape.templated:
        _add_variables(examples, records, shape, conversion, unread)
    refuses_image_tags = shape.reads_image_tags and not images

    all_texts: list[RenderedText] = []
    usable, sequence_counts = [], []
    notes: Counter[str] = Counter()
    problems: Problems = {}
    for index, result in _render(examples, shape, encoder, conversion).items():
        if isinstance(result, str):
            unusable[index] = result
            continue
        example = examples[index]
        texts, mentioned_keys = result
        try:
            for text in texts:
                if encoder.refuses(text.text):
                    raise RecordError(HUGE_WORD)
                if refuses_image_tags and "<img>" in text.text and _has_image_tags(example):
                    raise RecordError(
                        "its text names an image in <img> tags, which --field images=none would "
                        f"keep as text. {conversion.why_no_images}"
                    )
            if example.unread or example.unread_keys or example.passed_on:
                strings = [text.text for text in texts]
                values, keys = _unread_values(example, strings, mentioned_keys)
                unread.add(index, values, strings)
                unread.add(index, keys, strings, in_message=True)
            if images:
                images.write_into(texts, example)
        except RecordError as error:
            unusable[index] = str(error)
            continue
        if _has_remarks(example, texts):
            notes.update(_notes_on(example, texts))
            for problem in _problems_of(example, texts, options):
                problems.setdefault(problem, []).append(index)
        all_texts += texts
        usable.append(index)
        sequence_counts.append(len(texts))

    # A template writes all special tokens itself, except that a processor may still add a BOS.
    add_eos = not shape.templated
    add_bos = add_eos or shape.takes_images
    already_ended = None
    if add_eos and options.special_tokens == "parse":
        already_ended = encoder.have_ended([text.text for text in all_texts])
    masked = mask_tokens(all_texts, encoder, add_bos, add_eos, already_ended)

    counts = np.array(sequence_counts, np.int64)
    columns = {LOSS_MASK.name: masked.mask}
    if masked.weights is not None:
        columns[LOSS_WEIGHTS.name] = masked.weights
    if shape.labelled:
        labels = np.array([examples[index].desirable for index in usable], bool)
        columns[DESIRABLE.name] = labels.repeat(counts)
    documents = Documents(
        kind=shape.kind,
        tokens=masked.tokens,
        records=np.array(usable, np.int64),
        sequence_counts=counts,
        columns=columns,
        apart=shape.kind == "chat" and not shape.grouped and len(all_texts) > len(usable),
        prompt_length=masked.prompt_length,
        turn_ends=masked.turn_ends,
        prompt_ids=_prompt_encoder(all_texts, counts, encoder, add_bos),
        unusable=unusable,
        problems=problems,
        notes=notes,
    )
    return images.repeat_slots(documents, masked.images) if images else documents


def _parse(
    records: list[Any], shape: Shape, conversion: Conversion, images: BatchImages | None
) -> tuple[dict[int, Example], dict[int, str]]:
    """Returns the examples, and why each other record is unusable. Both are by record index."""
    parser = RecordParser(shape)
    examples, unusable = {}, {}
    for index, record in enumerate(records):
        try:
            if isinstance(record, Unreadable):
                raise RecordError(record.cause)
            example = parser.parse(record)
            if images:
                images.read(example)
            elif example.images or example.listed_images:
                raise RecordError(f"the record has images. {conversion.why_no_images}")
            examples[index] = example
        except RecordError as error:
            unusable[index] = str(error)
    return examples, unusable


def _has_image_tags(example: Example) -> bool:
    return any(image_tags(text) for side in example.sides for text in texts_of(side))


def _add_variables(
    examples: dict[int, Example],
    records: list[Any],
    shape: Shape,
    conversion: Conversion,
    unread: UnreadValues,
) -> None:
    """Makes each column, and each key of a message, that the template reads a record's variable.

    A column overrides a message's key, and the record's `chat_template_kwargs` override both.
    """
    names = {name for source in conversion.templates.values() for name in input_variables(source)}
    names -= conversion.named_tokens.keys()
    if not names:
        return
    columns = unread.take_columns(names)
    for index, example in examples.items():
        if not (columns or example.passed_on):
            continue
        variables: dict[str, Any] = {}
        for place, (path, value) in enumerate(example.passed_on):
            name = path.rpartition(".")[2]
            if name in names and name not in (example.variables or ()):
                value = _as_variable(value, shape)
                example.passed_on[place] = path, value
                variables.setdefault(name, value)
        for column, name in columns.items():
            value = records[index].get(column)
            if not is_empty(value):
                variables[name] = _as_variable(value, shape)
                example.passed_on.append((name, variables[name]))
        example.variables = variables | (example.variables or {}) or None


def _as_variable(value: Any, shape: Shape) -> Any:
    """A table's cell may spell its value, and a template takes the string "False" as true."""
    if isinstance(value, str):
        return _SPELLED_SWITCHES.get(value.lower(), decoded_or_same(value))
    return without_nulls(value) if shape.columnar else value


def _render(
    examples: dict[int, Example], shape: Shape, encoder: Encoder, conversion: Conversion
) -> dict[int, RenderedExample | str]:
    options = conversion.options
    make_renderer = partial(
        Renderer,
        templates=conversion.templates,
        named_tokens=conversion.named_tokens,
        control_tokens=[] if options.special_tokens == "parse" else encoder.controls.tokens,
        variables=options.template_vars,
        date=datetime.date.fromisoformat(options.template_date),
        train_on=options.train_on,
        empty_thinking=options.empty_thinking,
        with_images=shape.takes_images,
    )
    if shape.takes_images:
        # Rendering may happen in another process, which has no use for the files.
        examples = {
            index: replace(example, images=(), listed_images=())
            for index, example in examples.items()
        }
    skips_bad_records = options.on_bad_record == "skip"
    render = partial(
        render_all, examples, fingerprint(conversion), make_renderer, skips_bad_records
    )
    return run_confined(render) if shape.templated else render()


def _unread_values(
    example: Example, texts: list[str], mentioned_keys: Collection[str]
) -> tuple[list[NamedValue], list[NamedValue]]:
    """Returns what neither the parser nor the template has read: of the record, and of messages.

    A key that was passed on counts as read if the template mentions it, and wrote all of its text.
    """
    values, keys = list(example.unread), list(example.unread_keys)
    variables = example.variables or {}
    first_side = example.sides[0]
    has_tools = isinstance(first_side, Chat) and first_side.tools is not None
    for name, value in example.passed_on:
        key = name.rpartition(".")[2]
        if key == MESSAGE_TOOLS_KEY and not has_tools:
            continue  # The tools that a message lists reach every template in one way or another.
        if key not in variables:
            is_written = all(any(string in text for text in texts) for string in strings_in(value))
            if not (key in mentioned_keys and is_written):
                keys.append((name, value))
        elif variables[key] != value:  # A record has one value of each variable.
            keys.append((name, value))
        elif key not in mentioned_keys or _is_unwritten_prose(name, value, texts):
            values.append((name, value))
    return values, keys


def _is_unwritten_prose(name: str, value: Any, texts: list[str]) -> bool:
    """A template may take `thinking` for a switch, or write only some keys of its `documents`."""
    for _, prose in find_content(name, value):
        spellings = (prose, as_json(prose)[1:-1], json.dumps(prose)[1:-1], repr(prose)[1:-1])
        if " " in prose and not any(spelling in text for spelling in spellings for text in texts):
            return True
    return False


def _has_remarks(example: Example, texts: list[RenderedText]) -> bool:
    """Tells quickly whether there could be any note or problem. Most records have none."""
    for text in texts:
        if text.notes or text.omissions or text.typed_tokens:
            return True
    return bool(example.notes or example.unanswered or example.unasked)


def _notes_on(example: Example, texts: list[RenderedText]) -> list[str]:
    notes = [*example.notes, *(note for text in texts for note in text.notes)]
    if any(text.typed_tokens for text in texts):
        notes.append(TYPED_CONTROLS)
    if example.grouped:
        # A rollout may well be empty, and its group is still of use.
        notes += [_UNANSWERED.format(name) for name in example.unanswered]
    return list(dict.fromkeys(notes))


def _problems_of(example: Example, texts: list[RenderedText], options: Options) -> list[Problem]:
    omissions = [omission for text in texts for omission in text.omissions]
    problems = [Problem(omission.what, omission.fix) for omission in omissions]
    if options.train_on != "all" and not example.grouped:
        problems += [Problem(_UNANSWERED.format(name), "Fill it in") for name in example.unanswered]
    if not example.images:  # An image may be all that the user sends.
        problems += [Problem(_UNASKED.format(name), "Fill it in") for name in example.unasked]
    return list(dict.fromkeys(problems))


def _prompt_encoder(
    texts: list[RenderedText], sequence_counts: np.ndarray, encoder: Encoder, add_bos: bool
) -> Callable[[int], np.ndarray]:
    """Returns `Documents.prompt_ids`, which tokenizes all the prompts at its first call.

    They are tokenized anew because, within the whole text, a prompt's last token may depend on the
    answer.
    """

    @cache
    def all_prompts() -> Tokens:
        firsts = [texts[sequence] for sequence in starts_of(sequence_counts).tolist()]
        tokens = encoder.encode([first.text[: first.prompt_end] for first in firsts], parse=True)
        return encoder.lead(tokens, encoder.leads(tokens, (tokens.lengths > 0) & add_bos))

    return lambda doc: all_prompts()[doc]
