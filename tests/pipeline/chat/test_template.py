"""A template runs as it does in transformers, but cannot do harm or run for ever."""

import json

import pytest

from packprep.errors import RecordError, UsageError
from packprep.pipeline.chat.template import ChatTemplate
from tests.pipeline.chat import reference as ref

MESSAGES = [{"role": "user", "content": " <é> ", "items": 1}, ref.assistant("a")]


def run(source, messages=MESSAGES, size=100):
    return ChatTemplate(source, ref.SPECIAL, ref.DATE).render(messages, None, size).text


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages|tojson }} {{ messages[0]|tojson(indent=1, sort_keys=true) }}",
        "{{ messages[0].content|tojson(ensure_ascii=true) }}",
        "{{ messages[0]['items'] }} {{ messages[0].items()|list }} {{ messages[1].none }}",
        "{{ messages[1]['none'] is defined }} {{ {'first': 1}.first }} {{ messages[1].last }}",
        "{% for m in messages %}{{ loop['index'] }}{{ m.role.index('s') }}{% endfor %}",
        "{{ messages[1]['keys']()|list }} {{ messages[0].get('x', messages[1].role) }}",
        "{{ messages[0].content.split(sep='é') }} {{ '{}!'.format(messages[1].role.upper()) }}",
        "  {% for m in messages %}\n{{ loop.index }}{% break %}{% else %}no{% endfor %}\n.\n",
        "{% for m in messages if m.role != 'user' %}{{ loop.last }}{% endfor %}",
        "{% for x in [[1, [2]], 3] recursive %}{{ x if x is number else loop(x) }}{% endfor %}",
        "{% set x = 1 %}{% generation %}{% set x = 2 %}{{ x }}{% endgeneration %}{{ x }}",
        "{% macro f(a, b=messages[0].role) %}{{ a ~ b }}{% endmacro %}{{ f(1) }}{{ f(b=2, a=3) }}",
        "{% macro f() %}[{{ caller() }}]{% endmacro %}{% call f() %}{{ 2 ** 3 }}{% endcall %}",
        "{% set n = namespace(self=1) %}{% set n.self = n.self + 1 %}{{ n.self }}{{ n.no }}",
        "{% set a, b = [1] + [2] %}{{ dict(a=a, b='-' * b) }} {{ documents }} {{ tools }}",
        "{% filter upper %}{% for m in messages %}{{ m.role }}{% endfor %}{% endfilter %}",
    ],
)
def test_output_equals_transformers(source):
    assert run(source) == ref.by_transformers(source, MESSAGES)[0]


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages.append(1) }}",
        "{{ messages[0].pop('role') }}",
        "{{ messages[0]['clear']() }}",
        "{{ dict.clear(messages[0]) }}",
        "{{ messages[0].__class__.__name__ }}",
        "{{ namespace(_hidden=1) }}",
        "{% set n = namespace() %}{% set n._hidden = 1 %}",
        "{% include 'other' %}",
    ],
)
def test_templates_cannot_change_messages_or_reach_python(source):
    with pytest.raises(RecordError, match="template failed"):
        run(source)
    assert (len(MESSAGES), MESSAGES[0]["role"]) == (2, "user")


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in range(9999) %}{% for b in range(9999) %}words{% endfor %}{% endfor %}",
        "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}",
        "{{ messages[0].role * 10 ** 6 }}",
    ],
)
def test_steps_and_output_are_counted(source):
    with pytest.raises(RecordError, match=r"1,002,000 (steps|characters)"):
        run(source)


def test_tools_that_compare_equal_keep_their_own_json():
    values = [1, True, 1.0, 0.0, -0.0, None, float("nan"), {"a": 1, "b": 2}, {"b": 2, "a": 1}]
    tools = [{"function": value} for value in [*values, "x" * 9000]] * 2
    source = "{% for t in messages %}{{ t|tojson }}{{ t|tojson(indent=1) }}{% endfor %}"
    expected = [json.dumps(tool, indent=indent) for tool in tools for indent in (None, 1)]
    assert run(source, tools) == "".join(expected)


def test_the_limit_grows_with_the_chat():
    long = "x" * 3_000_000
    assert run("{{ messages[0].content }}", [ref.user(long)], len(long)) == long


def test_errors_carry_the_templates_own_words():
    with pytest.raises(RecordError, match="roles must alternate"):
        run("{{ raise_exception('roles must alternate') }}")
    with pytest.raises(UsageError, match="not valid Jinja at line 2"):
        run("\n{% for %}")
