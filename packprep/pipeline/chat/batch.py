"""Renders a batch of examples. A template is a program, so chats are rendered `confined`."""

from collections.abc import Callable, Collection

from packprep.errors import FatalRecord, RecordError
from packprep.pipeline.chat.rendered import Rendered
from packprep.pipeline.chat.renderer import Renderer
from packprep.pipeline.chat.sandbox import allow_render
from packprep.pipeline.chat.template import TemplateRunaway
from packprep.pipeline.runtime.confine import OutOfTime
from packprep.pipeline.runtime.tasks import keep
from packprep.pipeline.shapes.example import Chat, Example

# Filling in this many stencils takes far less than the time of one render.
_RUN = 1024

Outcome = tuple[list[Rendered], Collection[str]] | str
"""The sides, and the `passed_on` keys that the template mentions; or why the record is bad."""


def render_all(
    examples: dict[int, Example], key: str, make: Callable[[], Renderer], skip: bool = True
) -> dict[int, Outcome]:
    """`key` stands for the renderer that `make` gives, which is kept from batch to batch.

    Unless bad records are to be skipped, a template that runs to its limit stops the build at once.
    """
    renderer, results = keep("renderer", key, make), dict[int, Outcome]()
    for index, example in examples.items():
        try:
            if len(results) % _RUN == 0:
                allow_render(0)
            sides = renderer.render(example)
            results[index] = sides, _read(example, renderer) if example.passed_on else ()
        except RecordError as error:
            if isinstance(error, TemplateRunaway) and not skip:
                # Each of the other records might take as long as this one did.
                raise FatalRecord(index, f"{error}.") from None
            results[index] = str(error)
        except (MemoryError, OutOfTime) as error:
            results.clear()
            # What is too slow here may not be elsewhere, so skipping would not give equal bytes.
            raise FatalRecord(
                index,
                "the chat template passed its limit of "
                f"{'time' if isinstance(error, OutOfTime) else 'memory'}. "
                "Correct it, or pass another with --chat-template FILE.",
            ) from None
    return results


def _read(example: Example, renderer: Renderer) -> set[str]:
    chat, keys = example.sides[0], (name.rpartition(".")[2] for name, _ in example.passed_on)
    return {key for key in keys if isinstance(chat, Chat) and renderer.reads(key, chat)}
