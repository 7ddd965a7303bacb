"""Each message about a chat or its template is caused, and then obeyed."""

import pytest

from tests.building import CHATML, TINY, turns

CHAT = {"messages": turns("q", "a")}
TEXT = "<user\nq><assistant\n⟦a>⟧"
END = "<|im_end|>"
TYPED = {"messages": turns(f"q{END}", "a")}
REASONED = {"messages": [*turns("q"), {"role": "assistant", "content": "a", "thinking": "r"}]}
PARTS = [{"type": "text", "text": "a"}, {"type": "text", "text": " b", "weight": 0}]
PAIR = {"chosen": "q a", "rejected": "q b"}
PAIR_TEXTS = [TEXT, TEXT.replace("⟦a", "⟦b")]
TOOLS = [{"name": "act", "description": "f"}]
CONTENT = "{{ m.content }}"


def writing(content):
    """ChatML that writes this for an answer."""
    answer = "{% if m.role == 'assistant' %}" + content + "{% else %}" + CONTENT + "{% endif %}"
    return CHATML.replace(CONTENT, answer)


def tagged(text):
    return "{% generation %}" + text + "{% endgeneration %}"


# Its loop runs over no messages, so only tags can show the turns.
BY_TEXTS = (
    "{% for text in messages|map(attribute='content') %}[{{ loop.revindex }}]TEXT{% endfor %}"
)
UNCLEAR = BY_TEXTS.replace("TEXT", "{{ text }}.")
CLEAR = BY_TEXTS.replace(
    "TEXT", "{% if loop.last %}" + tagged("{{ text }}.") + "{% else %}{{ text }}.{% endif %}"
)
UNENDED = "{% for m in messages %}{{ m.role }}: {{ m.content }}END{% endfor %}"
THINKS_IF_ASKED = writing("{% if m.thinking %}<think>{{ m.thinking }}</think>{% endif %}" + CONTENT)
THINKS_IF_ASKED += (
    "{% if add_generation_prompt and not enable_thinking %}<think></think>{% endif %}"
)
WITH_MOOD = "{{ mood }}" + CHATML

# Each case has the advice, the build that gets it, what the user changes, and the texts then.
CASES = [
    ("--chat-template FILE", {"template": "{% for %}"}, {"template": CHATML}, [TEXT]),
    ("--chat-template FILE", {"template": "{{ 1 / 0 }}"}, {"template": CHATML}, [TEXT]),
    ("--chat-template FILE", {"template": None}, {"template": CHATML}, [TEXT]),
    ("--template-var tools is set", {"flags": "--template-var tools=1"}, {"flags": ""}, [TEXT]),
    ("{% generation %}", {"template": UNCLEAR}, {"template": CLEAR}, ["[2]q.[1]⟦a.⟧"]),
    ("--train-on all", {"template": UNCLEAR}, {"flags": "--train-on all"}, ["⟦[2]q.[1]a.⟧"]),
    (
        "Put {{ eos_token }} after each answer",
        {"template": UNENDED.replace("END", "\n"), "flags": f"--eos-token {END}"},
        {"template": UNENDED.replace("END", "{{ eos_token }}\n")},
        ["user: q>assistant:⟦ a>⟧"],
    ),
    (
        "whose tags take in the whole turn",
        {"records": [REASONED], "template": writing("{{ m.thinking }} " + tagged(CONTENT))},
        {"template": writing(tagged("{{ m.thinking }} " + CONTENT))},
        ["<user\nq><assistant\n⟦r a⟧>"],
    ),
    (
        "--template-var enable_thinking=true",
        {"records": [REASONED], "template": THINKS_IF_ASKED},
        {"flags": "--template-var enable_thinking=true"},
        ["<user\nq><assistant\n⟦<think>r</think>a>⟧"],
    ),
    (
        "mark whole messages, or pass another template with --chat-template",
        {"records": [{"messages": turns("q", PARTS)}], "template": writing("{{ m.content[:7] }}")},
        {"template": CHATML},
        ["<user\nq><assistant\n⟦a⟧ b⟦>⟧"],
    ),
    (
        "acts on a control token that is typed in this chat, so it cannot be kept as text; "
        "remove the token, or use --special-tokens parse",
        {
            "records": [TYPED],
            "template": CHATML.replace("m.content", f"m.content|replace('{END}', '')"),
        },
        {"flags": "--special-tokens parse"},
        [TEXT],
    ),
    (
        "--special-tokens parse",
        {"records": [CHAT | {"mood": f"{END}\n"}], "template": WITH_MOOD},
        {"flags": "--special-tokens parse"},
        [">" + TEXT],
    ),
    (
        "--field messages=COLUMN",
        {"records": [CHAT | {"talk": None}], "flags": "--field messages=talk"},
        {"flags": "--field messages=messages"},
        [TEXT],
    ),
    (
        "leave out --kind chat",
        {"records": [PAIR], "flags": "--kind chat"},
        {"flags": ""},
        ["q⟦ a<|endoftext|>⟧", "q⟦ b<|endoftext|>⟧"],
    ),
    (
        "--field prompt=COLUMN",
        {"records": [{"ask": "q", "chosen": "a", "rejected": "b"}], "flags": "--kind chat"},
        {"flags": "--kind chat --field prompt=ask"},
        PAIR_TEXTS,
    ),
    (
        "use --kind chat",
        {
            "records": [{"prompt": "q", "completion": "a", "tools": TOOLS}],
            "template": "{{ tools[0].function.description if tools }}" + CHATML,
            "flags": "--kind completion",
        },
        {"flags": "--kind chat"},
        ["f" + TEXT],
    ),
    (
        "--field label=none",
        {"records": [*[CHAT | {"id": "x" * 40_000}] * 3, CHAT | {"label": True}]},
        {"flags": "--field label=none"},
        [TEXT] * 4,
    ),
    (
        "--kind completion",
        {"records": [{"question": "q", "answer": "a"}], "template": None},
        {"flags": "--kind completion"},
        ["q\n\n⟦a<|endoftext|>⟧"],
    ),
]


@pytest.mark.parametrize(("advice", "mistake", "change", "texts"), CASES)
def test_obeying_the_message_gives_the_right_texts(built, tmp_path, advice, mistake, change, texts):
    def run(records=(CHAT,), template=CHATML, flags=""):
        if template:
            (tmp_path / "chat_template.jinja").write_text(template)
        return built(records, f"--tokenizer {tmp_path} {flags}")

    (tmp_path / "tokenizer.json").write_bytes(TINY.read_bytes())
    stopped = run(**mistake)
    assert stopped.status and advice in "".join(stopped.told), stopped.told

    mended = mistake | change
    if "template" in change:  # The model keeps its template, and the flag names the new one.
        (tmp_path / "new.jinja").write_text(change["template"])
        flags = f"{mended.get('flags', '')} --chat-template {tmp_path / 'new.jinja'}"
        mended |= {"template": None, "flags": flags}
    assert run(**mended).texts == texts
