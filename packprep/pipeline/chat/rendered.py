"""A text with the ranges of it that are trained."""

from dataclasses import dataclass

from packprep.pipeline.chat.locate import UnknownSpans, Verdict, merge
from packprep.pipeline.chat.template import Span
from packprep.pipeline.shapes.sample import Chat


@dataclass(slots=True)
class Rendered:
    text: str
    spans: list[Span]
    """Trained ranges, sorted and disjoint. Empty if the sample has nothing to train."""
    turn_ends: list[int]
    """Just after each assistant turn, trained or not."""
    prompt_end: int
    """Where the first trained turn, or the completion, starts."""
    literals: list[Span]
    """Control tokens that came from the record, not from the template."""
    notes: tuple[str, ...] = ()


def choose_turns(
    text: str, chat: Chat, turns: list[list[Span]], verdict: Verdict, train_on: str
) -> Rendered:
    """`turns` holds the ranges of each assistant message, trainable or not."""
    flags = zip(chat.messages, chat.trainable, strict=True)
    replies = [trainable for message, trainable in flags if message["role"] == "assistant"]
    trained = [number for number, trainable in enumerate(replies) if trainable]
    if train_on == "last":
        del trained[:-1]
    if verdict.shut_out and train_on != "all" and set(verdict.shut_out) & set(trained):
        raise UnknownSpans(
            "the chat has reasoning, but the template's generation prompt switches thinking "
            "off, so the model would never write it. Switch it on (for most templates, "
            "--template-var enable_thinking=true), or remove the reasoning"
        )
    spans = merge([span for number in trained for span in turns[number]])
    ends = [turn[-1][1] for turn in turns if turn]
    return Rendered(text, spans, ends, spans[0][0] if spans else len(text), [], verdict.notes)
