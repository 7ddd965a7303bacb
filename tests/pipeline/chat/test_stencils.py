"""A stencil must give just what running the template gives."""

import random
from contextlib import suppress

import pytest

from packprep.errors import RecordError
from packprep.pipeline.chat import stencils
from packprep.pipeline.chat.blanks import FIRST_BLANK, Assumptions, BlankText, NeedsRealText
from packprep.pipeline.chat.render import Renderer
from packprep.pipeline.chat.stencils import Stencil, StencilCache
from tests.pipeline.chat import reference as ref
from tests.support import sweep

CUE = "{% if add_generation_prompt %}<assistant>{% endif %}"
ROLES = [
    ("user", "assistant"),
    ("system", "user", "assistant", "user", "assistant"),
    ("user", "assistant", "assistant", "user"),
]
BITS = ["a", "b", "ab", "é🙂", " ", "\n", "\u3000", "<", ">", "> ", "<eos>", "count", "/"]
MARKUP = ["<think>", "</think>", "<think>\n", "\n</", "<tool_response>", "</tool_response>"]


def chats(rng, count, bits):
    for _ in range(count):
        messages = []
        for role in rng.choice(ROLES):
            untidy = "".join(rng.choices(bits, k=rng.randint(0, 3)))
            content = untidy if rng.random() < 0.3 else rng.choice(["x", "Go on, é.", "1 + 1\n= 2"])
            messages.append({"role": role, "content": content})
        if rng.random() < 0.1:
            messages[1]["weight"] = 0
        yield ref.sample({"messages": messages})


class AllRefused(AssertionError):
    pass


def compare(monkeypatch, template, samples, **options):
    """Renders with stencils and without, and returns how many samples filled one."""
    renderer, fill, filled = ref.renderer(template, **options), Stencil.fill, []

    def outcome(sample):
        try:
            return renderer.render(sample)
        except RecordError as error:
            return str(error)

    def counted(*arguments):
        filled.append(fill(*arguments))
        return filled[-1]

    with monkeypatch.context() as patch:
        patch.setattr(StencilCache, "render", lambda *_: None)
        expected = list(map(outcome, samples))
    if all(isinstance(result, str) for result in expected):
        raise AllRefused(expected[:1])
    with monkeypatch.context() as patch:
        patch.setattr(stencils, "RENDERS_BEFORE_STENCIL", 0)
        patch.setattr(Stencil, "fill", counted)
        assert list(map(outcome, samples)) == expected
    return sum(rendered is not None for rendered in filled)


def around(body):
    """Returns a template that writes `body` for each message, whose content is `c`."""
    turn = "{% set c = m.content %}<{{ m.role }}>" + body + "<eos>"
    return "{% for m in messages %}" + turn + "{% endfor %}" + CUE


@pytest.mark.parametrize(
    "body",
    [
        "{{ c }}",
        "{{ c|trim }}",
        "{{ c|safe }}{{ '<' ~ c|safe }}",
        "{{ c|tojson }}{{ [m, c + 'é']|tojson(true, indent=1)|trim }}",
        "{{ (' a' ~ c ~ 'b ').strip(' ab') }}",
        "{{ c.lstrip('\n') }}{{ c.rstrip()|string }}",
        "{{ c }}{{ 'ab' in c }}",
        "{{ c }}{{ 'ab' in 'a' + c }}{{ '<a' in c + 'a' }}",
        "{{ c }}{{ 'ba' in c + c }}",
        "{{ c }}{{ c.startswith('ab') }}{{ ('a' + c).startswith('ab') }}{{ c.endswith('> ') }}",
        "{{ c }}{{ c == 'a' }}{{ 'b' != c }}{{ c in ['ab', 1] }}{{ c == c }}{{ c == none }}",
        "{{ (c + '/' + c).split('/')[-1] }}",
        "{{ c.replace('b', '/') }}",
        "{% if c is string and c is not mapping and c|length > 0 %}{{ c }}{% endif %}",
        "{{ c.text }}{{ c['type'] }}{{ c|default('none', true) }}",
        "{{ [c, 1]|select('string')|map('trim')|join('-') }}",
        "{% set kept %} {{ c }} {% endset %}{{ kept|trim }}",
        "{% macro f(t) %}[{{ t }}]{% endmacro %}{{ f(c).strip('[]') }}",
        "{% if m.role == 'assistant' %}{% generation %}{{ c }}{% endgeneration %}"
        "{% else %}{{ c }}{% endif %}",
    ],
)
@pytest.mark.parametrize("train_on", sweep(["assistant", "all", "last"], 2))
def test_templates_that_only_look_for_markup_get_stencils(monkeypatch, body, train_on):
    samples = list(chats(random.Random(body), 150, BITS))
    assert compare(monkeypatch, around(body), samples, train_on=train_on) > 30


@pytest.mark.parametrize(
    "expression",
    [
        "c|length",
        "c|length > 2",
        "c|length is number",
        "c[0]",
        "c[1:]",
        "c|first",
        "c|reverse",
        "c|upper",
        "c.title()",
        "c.split()|length",
        "c.startswith('b', 1)",
        "m",
        "m|pprint",
        "c is lower",
        "c|int",
        "c|safe + '<'",
        "'<' + c|safe",
        "(c|safe)|string + '<'",
        "c < 'b'",
        "c in 'abc'",
        "c == messages[0].content",
        "messages[c] is defined",
        "namespace(a=1)[c]",
        "{'a': 1}[c]",
        "'{}'.format(c)",
        "'%s' % c",
        "'-'.join([c])",
        "[c, 'a']|unique|list|length",
        "([c] * 30)|join",
    ],
)
def test_templates_that_read_the_contents_are_run_on_every_chat(monkeypatch, expression):
    samples = list(chats(random.Random(expression), 20, BITS))
    template = around(
        "{{ c }}{% if m.role == 'user' and not loop.first %}{{ " + expression + " }}{% endif %}"
    )
    long = [sample for sample in samples if len(sample.sides[0].messages) > 2]
    long = [sample for sample in long if all(m["content"] for m in sample.sides[0].messages)]
    assert compare(monkeypatch, template, long) == 0


def test_a_stencil_is_not_used_for_contents_that_would_move_a_turn(monkeypatch):
    # The answer may go on as the generation prompt does, or end as an end token and a space would.
    template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    template += CUE.replace(">", "><think>\n")
    samples = list(chats(random.Random(0), 400, ["<think>\n", "\n</", "> ", "a"]))
    assert compare(monkeypatch, template, samples) > 100


def test_turns_found_by_rendering_prefixes_get_no_stencil(monkeypatch):
    template = "{% set all %}" + around("{{ c }}") + "{% endset %}{{ all }}"
    assert compare(monkeypatch, template, list(chats(random.Random(0), 20, BITS))) == 0


def test_nearly_all_real_templates_get_stencils(monkeypatch):
    names = sweep(ref.template_names(), 3)
    served = 0
    for name in names:
        samples = list(chats(random.Random(name), 40, BITS + MARKUP))
        served += compare(monkeypatch, ref.source(name), samples) > 0
    assert served >= 0.9 * len(names)


VALUES = ["x", "", "é <b>", 0, 3, 0.0, 1.5, True, False, None, [], [1, "a"], {}, {"k": "\n"}]


def agent_chats(rng, count):
    """Yields a few layouts, each with many fillings, of which some hold markup."""

    def text():
        untidy = "".join(rng.choices(BITS + MARKUP + ["<tools>"], k=rng.randint(0, 3)))
        return untidy if rng.random() < 0.06 else rng.choice(["x", "Go on, é.", "1 + 1\n= 2"])

    def reply(shape, **more):
        thought = shape.choice(["", "", "", "\n", " "]).join(["", text(), ""])
        return shape.choice(
            [
                ref.assistant(text(), **more),
                ref.assistant(text(), reasoning_content=thought, **more),
                ref.assistant(f"<think>\n{thought}\n</think>\n\n{text()}", **more),
                ref.assistant("" if more else text(), **more),
            ]
        )

    for _ in range(count):
        shape = random.Random(rng.randrange(5))
        messages = [ref.system(text())] if shape.random() < 0.3 else []
        for _ in range(shape.randint(1, 2)):
            messages.append(ref.user(text()))
            ids = [f"call{rng.randrange(9)}000{n}" for n in range(shape.choice([0, 1, 1, 2]))]
            if ids:
                value = rng.choice(VALUES) if rng.random() < 0.3 else text()
                calls = [ref.call(id_, rng.choice(["weather", "w"]), city=value) for id_ in ids]
                messages.append(reply(shape, tool_calls=calls))
                messages += [ref.result(id_, text()) for id_ in ids]
            messages.append(reply(shape))
        tool = ref.WEATHER | {"description": rng.choice(["Looks up"] * 12 + ["é", "<eos>"])}
        yield ref.sample({"messages": messages, "tools": shape.choice([[tool], [tool], None])})


def test_most_real_templates_get_stencils_for_tools_and_reasoning(monkeypatch):
    names, served = sweep(ref.template_names(), 6), []
    for number, name in enumerate(names):
        samples = list(agent_chats(random.Random(name), 60))
        train_on = ["assistant", "each", "last"][number % 3]
        with suppress(AllRefused):
            served.append(compare(monkeypatch, ref.source(name), samples, train_on=train_on))
    # Many templates write no calls, and an empty turn goes through the template.
    assert sum(count > 30 for count in served) >= 0.5 * len(names), served


@pytest.mark.parametrize(
    "call",
    [
        "{{ f.name }}{{ f.arguments|tojson }}{{ f.arguments is mapping }}{{ f.arguments }}",
        "{{ f|tojson(indent=2) }}{{ tools|tojson }}",
        "{% for k, v in f.arguments|dictsort %}{{ k }}{{ v|string }}{{ v|tojson }}{{ v is number }}"
        "{{ v is true }}{{ v is sequence }}{{ not v }}{% endfor %}{{ f.name }}",
        "{{ f|tojson }}{% for t in tools or [] %}{{ t.function.description|upper }}{% endfor %}",
    ],
)
def test_templates_that_write_calls_and_tools_get_stencils(monkeypatch, call):
    calls = (
        "{% for f in m.tool_calls|default([])|map(attribute='function') %}" + call + "{% endfor %}"
    )
    samples = list(agent_chats(random.Random(call), 150))
    assert compare(monkeypatch, around("{{ m.thinking }}{{ c }}" + calls), samples) > 100


def test_a_common_order_of_roles_comes_to_skip_the_template(monkeypatch):
    renderer, sample = ref.renderer(around("{{ c }}")), ref.sample(ref.FIRST)
    first = [renderer.render(sample) for _ in range(stencils.RENDERS_BEFORE_STENCIL)]
    monkeypatch.setattr(Renderer, "_run_template", None)
    assert renderer.render(sample) == first[0]


def test_chats_that_share_their_documents_get_stencils(monkeypatch):
    template = "{% for d in documents %}[{{ d.text }}]{% endfor %}" + around("{{ c }}")
    rng = random.Random(0)
    samples = list(chats(rng, 100, BITS))
    for sample in samples:
        sample.variables = {"documents": [{"text": rng.choice(["Cod swim.", "Cows do not."])}]}
    assert compare(monkeypatch, template, samples) > 50


def test_text_with_blanks_acts_as_any_text_that_meets_its_assumptions():
    rng, checked = random.Random(0), 0
    methods = ["strip", "split", "startswith", "endswith", "__contains__", "__eq__"]

    def word(shortest):
        return "".join(rng.choices("abc", k=rng.randint(shortest, 3)))

    def filled(value):
        if isinstance(value, list):
            return list(map(filled, value))
        return value.raw.translate(contents) if isinstance(value, BlankText) else value

    for _ in range(30_000):
        contents, assumptions = {FIRST_BLANK: word(1), FIRST_BLANK + 1: word(1)}, Assumptions(2)
        text = word(0) + assumptions.blank(0) + word(0) + assumptions.blank(1) + word(0)
        method, argument = rng.choice(methods), word(0) + word(0)
        with suppress(NeedsRealText):
            result = getattr(text, method)(argument)
            if not any(
                content[0] in assumptions.never_first[number]
                or content[-1] in assumptions.never_last[number]
                or any(part in content for part in assumptions.never_holds[number])
                for number, content in enumerate(contents.values())
            ):
                assert filled(result) == getattr(filled(text), method)(argument)
                checked += 1
    assert checked > 10_000
