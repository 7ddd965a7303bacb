"""Renders examples: each becomes one or more texts, with the spans of them that are trained.

    render_all -> Renderer.render -> Renderer._run_template       (see the package's docstring)

A completion is just its prompt and its answer, joined. A chat usually gives one text, but it is
divided if the template would drop something from a turn that is trained.
"""

import datetime
import json
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cache, lru_cache, partial
from itertools import count, pairwise
from typing import Any

from packprep.errors import FatalRecord, PackprepError, RecordError, UsageError
from packprep.pipeline.chat.contents import TypedTokens, find_omissions, to_json
from packprep.pipeline.chat.probes import (
    AdaptedTemplate,
    assistant_indexes,
    with_tools_from_message,
    without_repeated_tool_text,
)
from packprep.pipeline.chat.spans import RenderedText, choose_spans, trained_turns, weigh_pieces
from packprep.pipeline.chat.stencils import StencilCache
from packprep.pipeline.chat.template import (
    RESERVED_VARIABLES,
    ChatTemplate,
    Sandbox,
    TemplateFailure,
    TemplateRunaway,
    TextRange,
    allow_render,
)
from packprep.pipeline.chat.turns import TurnFinder, UnknownSpans
from packprep.pipeline.records.example import Chat, Completion, Example
from packprep.pipeline.records.fields import strings_in
from packprep.pipeline.runtime.tasks import thread_cached
from packprep.pipeline.runtime.workers import OutOfTime

ALL_IGNORED = "--train-on all ignored: only the responses of preference data are trained"

# An example's texts, and those of its `passed_on` keys that the template mentions.
RenderedExample = tuple[list[RenderedText], Collection[str]]

# The opening tag is optional, because the generation prompt may have written it.
_EMPTY_THINKING = re.compile(r"(?:[<\[][\w:]*think[>\]])?\s*[<\[]/[\w:]*think[>\]]\n*", re.I)
# Running a template renews the limit of time, but filling in a stencil does not. This many fill in
# well within the limit.
_EXAMPLES_PER_TIME_LIMIT = 1024


def render_all(
    examples: dict[int, Example],
    renderer_key: str,
    make_renderer: Callable[[], "Renderer"],
    skips_bad_records: bool = True,
) -> dict[int, RenderedExample | str]:
    """Renders a batch of examples. In place of a bad record, the result has the cause.

    A template is a program, so call this `confined`. The renderer is kept from batch to batch, for
    as long as its key stays the same.
    """
    renderer = thread_cached("renderer", renderer_key, make_renderer)
    results: dict[int, RenderedExample | str] = {}
    for index, example in examples.items():
        try:
            if len(results) % _EXAMPLES_PER_TIME_LIMIT == 0:
                allow_render(0)
            texts = renderer.render(example)
            results[index] = texts, renderer.mentioned_keys(example) if example.passed_on else ()
        except RecordError as error:
            if isinstance(error, TemplateRunaway) and not skips_bad_records:
                # The build stops at once, since each other record might take as long as this one.
                raise FatalRecord(index, f"{error}.") from None
            results[index] = str(error)
        except (MemoryError, OutOfTime) as error:
            results.clear()
            is_memory = isinstance(error, MemoryError)
            cause = (
                f"the chat template passed its limit of {'memory' if is_memory else 'time'}. "
                "Correct it, or pass another with --chat-template FILE."
            )
            if is_memory and renderer.train_on == "each":
                cause += " For long chats, leave out --train-on each, which repeats their history."
            # Another machine might manage this record, so skipping it would not give equal bytes.
            raise FatalRecord(index, cause) from None
    return results


class Renderer:
    """Renders examples under one build's options. One instance serves one thread.

    It caches what it learns of the template, but a result depends on the example alone.
    """

    def __init__(
        self,
        templates: dict[str, str],
        named_tokens: dict[str, str],
        control_tokens: list[str],
        variables: dict[str, Any],
        date: datetime.date,
        train_on: str,
        empty_thinking: str = "train",
        with_images: bool = False,
    ) -> None:
        for name in RESERVED_VARIABLES:
            if name in variables:
                raise UsageError(f"--template-var {name} is set for each record; leave it out")
        self._sources = templates
        self._variables = {name: token for name, token in named_tokens.items() if token is not None}
        self._variables |= variables
        self._typed_tokens = TypedTokens(control_tokens)
        self._date = date
        self.train_on = train_on
        self._empty_thinking = empty_thinking
        self._with_images = with_images
        self._template = cache(self._compile)
        # A template may behave differently under a record's variables, and for a chat with tools.
        self._turn_finder = lru_cache(maxsize=128)(self._make_turn_finder)
        self._stencils = lru_cache(maxsize=128)(self._make_stencils)
        self._use_counter = lru_cache(maxsize=128)(lambda variables: count())

    def render(self, example: Example) -> list[RenderedText]:
        """Returns a text for each side of the example, or several for a chat that is divided."""
        train_on = self.train_on
        if train_on == "all" and (example.paired or example.desirable is not None):
            train_on = "assistant"
        texts = []
        for side in example.sides:
            if isinstance(side, Chat):
                texts += self._render_sequences(side, example, train_on)
            else:
                texts.append(self._render_completion(side, train_on))
        if train_on != self.train_on:
            texts[0].notes += (ALL_IGNORED,)
        return texts

    def mentioned_keys(self, example: Example) -> set[str]:
        """Returns those of the keys that were passed on to the template which it mentions."""
        chat = example.sides[0]
        if not isinstance(chat, Chat):
            return set()
        keys = {name.rpartition(".")[2] for name, _ in example.passed_on}
        variables = {name for name in example.variables or () if self._mentions(name, chat)}
        return keys & variables | keys & self._template(chat.tools is not None).keys

    def _render_completion(self, completion: Completion, train_on: str) -> RenderedText:
        text = completion.prompt + completion.completion
        prompt_end = len(completion.prompt)
        start = 0 if train_on == "all" else prompt_end
        rendered = _trained_from(start, text, prompt_end)
        if completion.untrained and train_on != "all":
            rendered.leave_untrained(completion.untrained)
        rendered.typed_tokens = self._typed_tokens.find(text)
        return rendered

    def _render_sequences(self, chat: Chat, example: Example, train_on: str) -> list[RenderedText]:
        variables = self._record_variables(example.variables, chat) if example.variables else "{}"
        if train_on == "each":
            sequences = _divide_at_each_turn(chat, partial(self._render_chat, variables, train_on))
        else:
            whole = self._render_chat(variables, train_on, chat)
            sequences = [whole]
            # Under `all`, a further sequence would train the history a second time.
            if whole.omissions and train_on != "all" and not example.judged_whole:
                render = partial(self._render_chat, variables, train_on)
                sequences = _divide_where_needed(chat, whole, render)
        if self._empty_thinking == "context" and train_on != "all":
            for rendered in sequences:
                blocks = [_EMPTY_THINKING.match(rendered.text, span[0]) for span in rendered.spans]
                rendered.leave_untrained([block.span() for block in blocks if block])
        return sequences

    def _render_chat(self, variables: str, train_on: str, chat: Chat) -> RenderedText:
        has_tools = chat.tools is not None
        outline = _outline(variables)
        # Variables that list prose mostly occur once, and then a stencil could never serve.
        is_new_prose = outline and next(self._use_counter(variables)) == 0
        if not (self._with_images or is_new_prose):
            cached = self._stencils(variables, has_tools).render(chat, train_on)
            if cached is not None:
                return cached
        chat = without_repeated_tool_text(chat, self._template(has_tools))
        if outline:
            with suppress(UnknownSpans):  # The template may need the real words for its probes.
                return self._run_template(variables, train_on, chat, outline)
        return self._run_template(variables, train_on, chat)

    def _run_template(
        self, variables: str, train_on: str, chat: Chat, outline: str | None = None
    ) -> RenderedText:
        """Renders one chat and finds its spans, in the steps that the package's docstring shows."""
        turn_finder = self._turn_finder(outline or variables, chat.tools is not None)
        template = turn_finder.template
        if outline:
            template = template.with_variables(json.loads(variables))
        chat_json = _valid_json((chat.messages, chat.tools))
        chat_bytes = len(chat_json) + len(variables)

        # 1. Run the template.
        output = template.render(chat, chat_bytes)
        text = output.text
        chat_with_tools = with_tools_from_message(chat, text)
        if chat_with_tools is not None:
            return self._run_template(variables, train_on, chat_with_tools, outline)
        typed_tokens: list[TextRange] = []
        if self._typed_tokens.occur_in_json(chat_json):
            # From here on, `chat` and `output` hold no token that could pass for the template's.
            chat, output, typed_tokens = self._typed_tokens.locate(template, chat, text, chat_bytes)

        # 2. Find the assistant's turns.
        try:
            turns, findings = turn_finder.find(chat, output, chat_bytes)
        except UnknownSpans:
            if outline or train_on != "all":
                raise
            rendered = _trained_from(0, text, prompt_end=0)
            rendered.typed_tokens = typed_tokens
            return rendered

        # 3. Choose what to train of them.
        rendered = choose_spans(text, chat, turns, findings, train_on)
        rendered.typed_tokens = typed_tokens
        if train_on != "all":
            weigh_pieces(rendered, template, chat, output.text, chat_bytes, train_on)

        # 4. See what the template left out.
        trained = trained_turns(chat, train_on)
        rendered.omissions, emptied_turns = find_omissions(output.text, chat, findings, trained)
        if emptied_turns:
            # Training these would teach the model to say nothing.
            rendered.leave_untrained([span for turn in emptied_turns for span in turns[turn]])
        return rendered

    def _record_variables(self, variables: dict[str, Any], chat: Chat) -> str:
        """Returns those of a record's variables that the template mentions, as JSON."""
        used = {name: value for name, value in variables.items() if self._mentions(name, chat)}
        encoded = _valid_json(used)
        if self._typed_tokens.occur_in_json(encoded):
            raise RecordError(
                "its variables for the template hold a control token, which cannot be kept as "
                "text; remove the token, or use --special-tokens parse"
            )
        return encoded.decode()

    def _mentions(self, name: str, chat: Chat) -> bool:
        template = self._template(chat.tools is not None)
        return name in template.names and name not in RESERVED_VARIABLES

    def _make_stencils(self, variables: str, has_tools: bool) -> StencilCache:
        turn_finder = self._turn_finder(_outline(variables) or variables, has_tools)
        return StencilCache(turn_finder, json.loads(variables), self._typed_tokens)

    def _make_turn_finder(self, variables: str, has_tools: bool) -> TurnFinder:
        template = self._template(has_tools).copy_into(Sandbox(self._date))
        template = template.with_variables(json.loads(variables))
        return TurnFinder(AdaptedTemplate(template, has_tools, self._with_images))

    def _compile(self, has_tools: bool) -> ChatTemplate:
        name = "tool_use" if has_tools and "tool_use" in self._sources else "default"
        if name not in self._sources:
            others = f" named default (only {', '.join(self._sources)})" if self._sources else ""
            # This is no RecordError, because skipping bad records would then skip them all.
            raise PackprepError(
                f"these records need a chat template, and the tokenizer has none{others}. "
                "Pass --chat-template FILE, or the tokenizer of the model's chat version. Records "
                "made of strings can be joined as plain text with --kind completion"
            )
        return ChatTemplate(self._sources[name], self._variables, self._date)


@lru_cache(maxsize=128)
def _outline(variables: str) -> str | None:
    """Returns the variables with one word for each value within any that lists prose, if one does.

    A variable such as `documents` differs in every record. Probes take far longer than a render, so
    they are run on its outline, which many records share.
    """

    def without_words(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: without_words(item) for key, item in value.items()}
        if isinstance(value, list):
            return [without_words(item) for item in value]
        if not value:
            return value
        return "text" if isinstance(value, str) else type(value)(1)

    values = json.loads(variables)
    outlined = {
        name: without_words(value)
        for name, value in values.items()
        if not isinstance(value, str)
        and any(" " in text or not text.isascii() for text in strings_in(value))
    }
    return json.dumps(values | outlined) if outlined else None


def _trained_from(start: int, text: str, prompt_end: int) -> RenderedText:
    """Returns a text that has no turns, and is trained from `start` to its end."""
    spans = [(start, len(text))] if start < len(text) else []
    return RenderedText.from_spans(text, spans, prompt_end, turn_ends=[len(text)])


def _valid_json(value: Any) -> bytes:
    try:
        return to_json(value)
    except (ValueError, TypeError, RecursionError) as error:
        raise RecordError(f"the chat is not valid text ({error}); correct the record") from None


# Dividing a chat into sequences, each of which is the chat up to one of its turns. Messages after
# the last trained turn teach nothing, and may be in no sequence.

_RenderChat = Callable[[Chat], RenderedText]


def _divide_at_each_turn(chat: Chat, render: _RenderChat) -> list[RenderedText]:
    """Returns a sequence for each trained turn, as `--train-on each` asks."""
    trained_ends = [index + 1 for index, trainable in enumerate(chat.trainable) if trainable]
    if not trained_ends:
        return [render(chat)]
    turn_ends = [end for end in trained_ends if chat.messages[end - 1]["role"] == "assistant"]
    cuts = sorted({0, *turn_ends, trained_ends[-1]})
    return _with_targets([_render_part(chat, start, end, render) for start, end in pairwise(cuts)])


def _divide_where_needed(
    chat: Chat, whole: RenderedText, render: _RenderChat
) -> list[RenderedText]:
    """Returns the fewest sequences in which every trained turn keeps all that it can.

    Many templates drop a turn's reasoning once another question follows it. Such a turn is trained
    in a sequence that ends before that question, and is only history in the later ones:

        q1 A1 q2 A2   ->   q1 A1,   q1 a1 q2 A2        (capitals are trained)

    LFM2.5 keeps an earlier turn's reasoning only until an answer follows, so its history lacks it.
    """
    # Sequences are split off from the end. `head` is the rest, which shows `end` messages.
    head, end = whole, len(chat.messages)
    split_off = []
    while shorter := _shorter_head(chat, head, end, render):
        cut, head = shorter
        if any(chat.trainable[cut:end]):
            split_off.append(_render_part(chat, cut, end, render))
        end = cut
    return _with_targets([head, *reversed(split_off)])


def _shorter_head(
    chat: Chat, head: RenderedText, end: int, render: _RenderChat
) -> tuple[int, RenderedText] | None:
    """Returns the latest cut that lets one of the head's turns keep more, and the text up to it."""
    indexes = assistant_indexes(chat)
    damaged_turns = {omission.turn for omission in head.omissions if omission.turn is not None}
    for turn in sorted(damaged_turns, reverse=True):
        better = []
        # The later cut is preferred, since it shows the turn's reasoning to the steps that follow.
        for cut in dict.fromkeys([_end_of_steps(chat, indexes[turn]), indexes[turn] + 1]):
            if cut < end:
                with suppress(TemplateFailure):
                    shorter = _render_part(chat, 0, cut, render)
                    if _count_omissions(shorter, [turn]) < _count_omissions(head, [turn]):
                        better.append((cut, shorter))
        if better:
            return min(better, key=lambda option: _count_omissions(option[1], range(turn + 1)))
    return None


def _end_of_steps(chat: Chat, first_step: int) -> int:
    """Returns the index after the last trained turn that comes before the user speaks again."""
    end = first_step + 1
    for index in range(end, len(chat.messages)):
        role = chat.messages[index]["role"]
        if role == "user":
            break
        if role == "assistant" and chat.trainable[index]:
            end = index + 1
    return end


def _count_omissions(rendered: RenderedText, turns: Collection[int]) -> int:
    return sum(omission.turn in turns for omission in rendered.omissions)


def _render_part(chat: Chat, start: int, end: int, render: _RenderChat) -> RenderedText:
    """Renders the first `end` messages, and trains none before `start`."""
    trainable = [False] * start + chat.trainable[start:end]
    rendered = render(Chat(chat.messages[:end], trainable, chat.tools))
    rendered.message_count = end
    return rendered


def _with_targets(sequences: list[RenderedText]) -> list[RenderedText]:
    """Drops the sequences in which the template left nothing to train, but not their omissions."""
    kept = [sequence for sequence in sequences if sequence.span_count] or sequences[-1:]
    if len(kept) < len(sequences):
        kept[0].omissions = tuple(
            omission for sequence in sequences for omission in sequence.omissions
        )
    return kept
