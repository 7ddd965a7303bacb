"""Runaway templates. Each passes the tightened limits, but would end without harm anyway."""

import resource
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest

from packprep import PackprepError
from packprep.errors import FatalRecord
from packprep.pipeline.chat.render import Renderer, render_all
from packprep.pipeline.records.example import Chat, Example
from packprep.pipeline.runtime import executors, workers
from packprep.pipeline.runtime.tasks import clear_thread_cache, thread_cached
from tests.building import (
    CHATML,
    build,
    build_in_pieces,
    chatml,
    random_chats,
    read_segments,
    turns,
    write_jsonl,
)
from tests.pipeline.chat.reference import DATE

RUNAWAYS = {
    "{% set s = text|center(300000000) %}": "memory",
    "{% set s = text.ljust(300000000) %}": "memory",
    "{% set s = (text * 10000)|replace('o', text * 5000) %}": "memory",
    "{% set s = range(30000)|join(text * 2500) %}": "memory",
    "{% set s = '%300000000s' % text %}": "memory",
    "{% set n = namespace(s=text) %}"
    "{% for _ in range(26) %}{% set n.s = n.s ~ n.s %}{% endfor %}": "memory",
    "{% macro f(s, n) %}{{ f(s + s, n - 1) if n }}{% endmacro %}{{ f(text, 25) }}": "memory",
    "{% for a in range(999) if range(99999)|reject('number')|list %}{% endfor %}": "time",
    "{% set n = (text|length + 5) ** 30000000 %}": "time",
}
# Comparing two trees of shared lists never returns to the interpreter.
STUCK = (
    "{% set n = namespace(a=[], b=[]) %}{% for _ in range(29) %}"
    "{% set n.a = [n.a, n.a] %}{% set n.b = [n.b, n.b] %}{% endfor %}{{ n.a == n.b }}"
)


def on_boom(source):
    start = "{% set text = messages[0].content %}{% if text == 'boom' %}"
    return start + source + "{% endif %}" + CHATML


@pytest.fixture(autouse=True)
def tight_limits(monkeypatch):
    def start_worker():
        worker = workers.Worker()
        worker.preload("tests.pipeline.runtime.tight")
        return worker

    monkeypatch.setattr(executors, "new_worker", start_worker)
    monkeypatch.setattr(
        workers, "_confining_worker", partial(thread_cached, "worker", None, start_worker)
    )
    yield
    clear_thread_cache()


def render(source, *questions):
    examples = [Example((Chat(turns(text, "a"), [False, True]),)) for text in questions]
    make = partial(Renderer, {"default": source}, {}, [], {}, DATE, "assistant")
    return workers.run_confined(partial(render_all, dict(enumerate(examples)), source, make))


@pytest.mark.parametrize(("source", "limit"), RUNAWAYS.items())
def test_a_render_is_bounded_as_a_whole(source, limit):
    with pytest.raises(FatalRecord, match=rf"\(1, 'the chat template passed its limit of {limit}"):
        render(on_boom(source), "fine", "boom")


def test_compiling_is_bounded_too_since_it_works_out_constants():
    with pytest.raises(FatalRecord, match="limit of time"):
        render("{{ 9 ** 30000000 }}", "fine")


def test_a_loop_in_native_code_is_ended_and_the_next_call_works():
    with pytest.raises(PackprepError, match="limit of time, and its process had to be ended"):
        render(on_boom(STUCK), "boom")
    assert render(CHATML, "fine")[0][0][0].text.startswith("<|im_start|>user\nfine")


def test_the_memory_grows_with_the_chat():
    long = "x" * 40_000_000
    assert long in render(CHATML, long)[0][0][0].text


def test_a_chat_that_is_too_long_for_a_sequence_at_each_turn_is_told_so():
    example = Example((Chat(turns(*["x" * 40_000] * 120), [False, True] * 60),))

    def render_with(train_on):
        make = partial(Renderer, {"default": CHATML}, {}, [], {}, DATE, train_on)
        return workers.run_confined(partial(render_all, {0: example}, train_on, make))

    with pytest.raises(FatalRecord, match="leave out --train-on each"):
        render_with("each")
    assert render_with("assistant")[0][0][0].span_count == 60


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_runaway_names_its_line_and_cannot_be_skipped(tmp_path, num_workers):
    """In a thread, as on a Dask worker. With no workers, the task runs in this process."""
    chats = [*random_chats(39), {"messages": turns("boom", "a")}]
    source, template = write_jsonl(tmp_path / "data.jsonl", chats), tmp_path / "t.jinja"
    template.write_text(on_boom(next(iter(RUNAWAYS))))
    options = {"chat_template": template, "on_bad_record": "skip"}
    options["sizes"] = {"min_chunk_bytes": 2000 if num_workers else 1 << 20}
    with (
        ThreadPoolExecutor(1) as thread,
        pytest.raises(PackprepError, match=r"data\.jsonl, line 40: .* limit of memory.*--chat-t"),
    ):
        thread.submit(build_in_pieces, source, tmp_path / "out", **options).result()
    if not num_workers:  # The template is corrected, as the message asks.
        template.write_text(CHATML)
        build_in_pieces(source, tmp_path / "out", seq_len=256, **options)
        assert len(read_segments(tmp_path / "out")) == 40


def test_nothing_is_rendered_after_a_record_that_takes_the_template_to_its_limit(tmp_path):
    chats = [{"messages": turns(text, "a")} for text in ("fine", "bad", "boom")]
    source, template = write_jsonl(tmp_path / "data.jsonl", chats), tmp_path / "t.jinja"
    refusal = "{% if messages[0].content == 'bad' %}{{ 'a' * 2000000 }}{% endif %}"
    template.write_text(refusal + on_boom(next(iter(RUNAWAYS))))
    with pytest.raises(PackprepError, match="line 2: the chat template failed"):
        build_in_pieces(source, tmp_path / "out", chat_template=template)


def test_the_callers_process_is_left_as_it_was(tmp_path):
    def state():
        return resource.getrlimit(resource.RLIMIT_AS), psutil.Process().children()

    before = state()
    _, stats = build(tmp_path, random_chats(5), chat_template=chatml(tmp_path), seq_len=512)
    assert stats["documents"]["packed"] == 5 and state() == before
