"""The images of a batch of records: read, checked, and given their tokens.

An image has hundreds of equal tokens. They are encoded as one, which is then repeated:

    <start><pad><end>  ->  <start><pad><pad><pad><pad><end>
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, cycle

import numpy as np

from packprep.errors import PackprepError, RecordError
from packprep.formats.images import INSIDE_IMAGE, image_id
from packprep.pipeline.chat.rendered import Rendered
from packprep.pipeline.inputs.image_files import ImageFiles
from packprep.pipeline.kinds.masks import Masked
from packprep.pipeline.kinds.recipe import Recipe
from packprep.pipeline.shapes.detect import Shape
from packprep.pipeline.shapes.example import Chat, Completion, Example, Image
from packprep.pipeline.shapes.image_marks import ImageMarks, splice, texts_of
from packprep.pipeline.shapes.images import OWN, STAND_IN
from packprep.pipeline.tokenizing.encoder import Encoder
from packprep.pipeline.tokenizing.tokens import Tokens
from packprep.vision.files import BadImage, measure
from packprep.vision.processor import Processor, load_processor

# Files are held until they are stored, up to this much. The rest are read again.
_MOST_HELD = 16 << 20


@dataclass(frozen=True)
class Picture:
    id: int
    # What replaces the mark, with each run of the image's token cut to one; and the runs' lengths
    text: str
    runs: tuple[int, ...]


class BatchImages:
    def __init__(self, shape: Shape, encoder: Encoder, recipe: Recipe) -> None:
        assert recipe.processor is not None
        self._processor = own = load_processor(recipe.processor)
        self._marks = ImageMarks(own.before, own.mark, own.after)
        self._files = ImageFiles(shape.image_folder, recipe.options.allow_outside_images)
        ids = {token.content: number for number, token in encoder.reference.added.items()}
        if missing := [token for token in (own.mark, own.slot) if token not in ids]:
            raise PackprepError(
                f"The tokenizer {encoder.reference.name} has no token {missing[0]}, which its "
                "processor writes for an image. Use the model's own tokenizer."
            )
        self._slot_id = ids[own.slot]
        self._tokens = re.compile(f"{re.escape(own.mark)}|{re.escape(own.slot)}")
        self._pictures: dict[Image, Picture] = {}
        self._sources: dict[int, Image] = {}
        self._held = 0

    def place(self, example: Example) -> None:
        example.notes = self._marks.place(example)
        for image in example.images:
            if image not in self._pictures:
                self._pictures[image] = self._load(image)

    def read(self, image: int) -> bytes:
        if isinstance(source := self._sources[image], bytes):
            return source
        if image_id(file := self._files.read(source)) != image:
            raise PackprepError(
                f"{source} changed during the build. Run again once it is complete."
            )
        return file

    def write_out(self, example: Example, sequences: list[Rendered]) -> list[list[Picture]]:
        """Puts each image's text in place of its mark. Returns each sequence's images, in order."""
        # All the sequences of a chat that was divided come from its one side.
        sides = cycle(example.sides)
        return [self._write_out(example, next(sides), rendered) for rendered in sequences]

    def _write_out(
        self, example: Example, side: Chat | Completion, rendered: Rendered
    ) -> list[Picture]:
        own, text = self._processor, rendered.text
        shown = texts_of(side)[: rendered.message_count]
        numbers = [int(n) for part in shown for n in STAND_IN.findall(part)]
        literals = set(rendered.literals)
        marks = [m for m in self._tokens.finditer(text) if m.span() not in literals]
        if isinstance(side, Completion) and not marks:
            marks = list(STAND_IN.finditer(text))
        elif [m[0] for m in marks] != [own.mark] * len(numbers):
            raise RecordError(
                f"it has {len(numbers)} image(s), but the chat template wrote {len(marks)} of the "
                f"mark {own.mark}; put images in the user's messages, and use the model's template"
            )
        if max(numbers, default=-1) >= len(example.images):
            raise RecordError(f"its text holds U+{ord(OWN):X}, which is no character; remove it")
        pictures = [self._pictures[example.images[number]] for number in numbers]

        edits = []
        for mark, picture in zip(marks, pictures, strict=True):
            start, end = mark.span()
            wrapped = text.endswith(own.before, 0, start) and text.startswith(own.after, end)
            if wrapped:
                start, end = start - len(own.before), end + len(own.after)
            around = wrapped or isinstance(side, Completion)
            edits.append((start, end, own.before * around + picture.text + own.after * around))
        edited, move = splice(text, edits)
        if f"<{OWN}" in edited:
            raise RecordError("parts or images stand where only a string can; move them")
        rendered.move(edited, move)
        # Line breaks at the edge may share a token with the text beside them.
        rendered.images = tuple(
            (move(start) + len(new) - len(new.lstrip()), move(start) + len(new.rstrip()))
            for start, _, new in edits
        )
        return pictures

    def repeat(self, masked: Masked, pictures: list[list[Picture]]) -> tuple[Masked, np.ndarray]:
        """With all of each image's tokens, and the column that says where the images are."""
        tokens, flat = masked.tokens, list(chain(*pictures))
        counts, column = np.ones(len(tokens.ids), np.int64), np.zeros(len(tokens.ids), np.int64)
        for (start, stop), picture in zip(masked.images, flat, strict=True):
            slots = start + np.flatnonzero(tokens.ids[start:stop] == self._slot_id)
            counts[slots], column[start:stop] = picture.runs, INSIDE_IMAGE
        places = np.append(0, counts.cumsum())
        column = column.repeat(counts)
        column[places[[start for start, _ in masked.images]]] = [own.id for own in flat]

        def longer(sequence: int) -> Callable[[int], int]:
            first = tokens.bounds[sequence]
            return lambda length: int(places[first + length] - places[first])

        whole = Masked(
            Tokens(tokens.ids.repeat(counts), places[tokens.bounds]),
            masked.mask.repeat(counts) & (column == 0),
            lambda sequence: longer(sequence)(masked.prompt_length(sequence)),
            lambda sequence: list(map(longer(sequence), masked.turn_ends(sequence))),
            weights=None if masked.weights is None else masked.weights.repeat(counts),
        )
        return whole, column

    def _load(self, image: Image) -> Picture:
        file = image if isinstance(image, bytes) else self._files.read(image)
        try:
            picture = Picture(image_id(file), *_short_text(self._processor, *measure(file)))
        except BadImage as error:
            name = "" if isinstance(image, bytes) else f" {image[:200]!r}"
            raise RecordError(f"the image{name} {error}") from None
        self._held += len(file)
        self._sources.setdefault(picture.id, file if self._held <= _MOST_HELD else image)
        return picture


@lru_cache(maxsize=1024)
def _short_text(processor: Processor, width: int, height: int) -> tuple[str, tuple[int, ...]]:
    text, slot = processor.text(width, height), processor.slot
    run = re.compile(f"(?:{re.escape(slot)})+")
    return run.sub(slot, text), tuple(len(found) // len(slot) for found in run.findall(text))
