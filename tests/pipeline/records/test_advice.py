"""Each message about an input is caused, and then obeyed."""

import io
import re
import sys

import numpy as np
import pandas as pd
import pytest

import packprep
from packprep import PackprepError
from tests.building import build_from, expected_documents, read_documents, read_segments, turns
from tests.pipeline.chat.reference import assistant, user
from tests.pipeline.readers.reading import as_jsonl, as_zip, save, save_all, texts

ONE, TWO = "The mill opened in the spring.", "A river runs past the door."
CHAT, QA = {"messages": turns("q", "a")}, {"question": "q", "answer": "a"}
WORKBOOK = as_zip("xl/workbook.xml", "<workbook/>")
RECORD = '{"text": "a"}'


@pytest.mark.parametrize(
    ("name", "data", "advice", "converted"),
    [
        ("a.xlsx", WORKBOOK, "Save each sheet as CSV", {"a.csv": "\ufefftext\r\nb\r\n"}),
        ("a.xls", b"\xd0\xcf\x11\xe0" + bytes(99), "Save each sheet as CSV", {"a.csv": "text\nb"}),
        ("a.docx", as_zip("word/document.xml", "b"), "Convert it to text", {"a.txt": "b"}),
        ("a.pdf", "%PDF-1.4\n", "Convert it to text", {"a.txt": "b"}),
        ("a.zip", as_zip("b.jsonl", '"b"'), "Unpack", {"b.jsonl": '"b"'}),
    ],
    ids=["xlsx", "xls", "docx", "pdf", "zip"],
)
def test_no_flag_is_advised_for_a_file_that_must_be_converted(
    tmp_path, caplog, name, data, advice, converted
):
    path = save(tmp_path / name, data)
    for argument in (path, tmp_path, f"{tmp_path}/*"):
        with pytest.raises(PackprepError, match=advice) as error:
            texts(argument)
        assert "--" not in str(error.value)
    assert texts(save_all(tmp_path, converted)) == ["b"]
    assert advice in caplog.text and "--format" not in caplog.text


@pytest.mark.parametrize(
    ("name", "data", "mistake", "advice", "mended", "expected"),
    [
        ("a.txt", RECORD, {}, "--format jsonl", {"format": "jsonl"}, ["a"]),
        ("a.txt", RECORD, {}, "--format lines", {"format": "lines"}, [RECORD]),
        ("a.txt", "a", {"kind": "chat"}, "Leave one out", {}, ["a"]),
        ("a.txt", "a", {"config": "en"}, "Leave them out", {}, ["a"]),
        ("a.txt", "a", {"image_root": "."}, "Leave it out", {}, ["a"]),
        ("a.dat", "text\na", {}, "--format", {"format": "csv"}, ["a"]),
        ("a.dat", "a\nb", {}, "--format", {"format": "paragraphs"}, ["a\nb"]),
        ("a.csv", f"{ONE}\nb", {}, "--field text=", {"field": f"text={ONE}"}, ["b"]),
        ("a.csv", "id\n7", {}, "--field text=", {"field": "text=id"}, ["7"]),
        ("a.csv", "x,y\na,b", {"field": "text=z"}, "'x', 'y'", {"field": "text=y"}, ["b"]),
        ("a.tsv", 'n\ttext\n1\t"a\n2\tb"', {}, "--format tsv", {"format": "tsv"}, ["a\n2\tb"]),
        ("a.tsv", 'n\ttext\n1\t"a', {}, "--format raw-tsv", {"format": "raw-tsv"}, ['"a']),
    ],
)
def test_advice_on_a_file_or_its_folder(tmp_path, name, data, mistake, advice, mended, expected):
    path, out = save(tmp_path / "in" / name, data), tmp_path / "out"
    for argument in (path, path.parent):
        if argument.is_dir() and "config" in mistake:  # A folder may have configs.
            continue
        with pytest.raises(PackprepError, match=advice):
            build_from(argument, out, **mistake)
    build_from(path.parent, out, **mended)
    assert read_documents(out) == expected_documents(expected)


IDS = {"input_ids": [5, 6]}
RANKED = {"question": "q", "completions": ["a", "b"], "ranks": [1, 0]}
SIDES = {"q": "q ", "chosen": "a", "rejected": "b"}
LATE_LABEL = [CHAT | {"id": "x" * 40_000}] * 3 + [CHAT | {"label": False}]
ANSWERED = "<user\nq><assistant\n⟦a>⟧"


@pytest.mark.parametrize(
    ("records", "mistake", "advice", "mended", "expected"),
    [
        ([CHAT | IDS], "", "--kind chat", "", ANSWERED),
        ([CHAT | IDS], "", "--kind tokens", "", "⟦#$⟧"),
        ([{"text": "a"} | IDS], "", "--kind text", "", "⟦a<|endoftext|>⟧"),
        ([{"x": [5, 6]}], "--kind tokens", "--field input_ids=", "x", "⟦#$⟧"),
        ([RANKED], "", "--keep-column ranks", "", ANSWERED),
        ([SIDES], "", "--field prompt=", "q --kind chat", "<user\nq ><assistant\n⟦a>⟧"),
        (LATE_LABEL, "", "--field label=none", "", ANSWERED),
    ],
)
def test_advice_on_a_shape(built, records, mistake, advice, mended, expected):
    assert advice in "".join(built(records, mistake).told)
    assert built(records, advice + mended).texts[0] == expected


def test_advice_on_python_objects(tmp_path):
    np.save(tmp_path / "a.npy", [[5, 6], [7, 8]])
    with pytest.raises(PackprepError, match=r"numpy\.load") as error:
        packprep.build(tmp_path / "a.npy", tmp_path / "out", seq_len=8)
    code = re.search(r"records (\(.*\))\.", str(error.value))[1]
    packprep.build(
        eval(code, {"numpy": np, "path": tmp_path / "a.npy"}), tmp_path / "out", seq_len=8
    )
    assert read_segments(tmp_path / "out") == {0: [(0, [5, 6], None)], 1: [(0, [7, 8], None)]}

    with pytest.raises(PackprepError, match="Open it with 'rb'"):
        texts([io.StringIO(RECORD)])
    assert texts([io.BytesIO(as_jsonl([{"text": "a"}]).encode())]) == ["a"]


def test_a_table_that_arrow_cannot_hold_is_given_as_dicts(tmp_path):
    table = pd.DataFrame({"id": [1, "x"], "text": ["a", "b"]})
    with pytest.raises(PackprepError, match="Give its rows as dicts"):
        build_from(table, tmp_path)
    build_from(table.to_dict("records"), tmp_path)
    assert read_documents(tmp_path) == expected_documents(["a", "b"])


def test_standard_input_is_piped_in(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(RECORD.encode())))
    with monkeypatch.context() as patch, pytest.raises(PackprepError, match="Pipe the data"):
        patch.setattr(sys.stdin, "isatty", lambda: True)
        texts("-")
    assert texts("-") == ["a"]


def test_token_ids_are_given_one_of_their_roles(built):
    records = [{"x": [5, 6], "y": [0, 1]}]
    flags = "--kind tokens --field input_ids=x --field"
    assert (
        "tokens have the roles input_ids, labels, mask"
        in built(records, f"{flags} output=y").told[0]
    )
    assert built(records, f"{flags} mask=y").texts == ["#⟦$⟧"]


def test_a_key_is_quoted_for_jq(tmp_path):
    with pytest.raises(PackprepError, match=re.escape("""(jq '.["train-set"]')""")):
        texts(save(tmp_path / "a.json", f'{{"train-set": [{RECORD}]}}'))
    assert texts(save(tmp_path / "a.json", f"[{RECORD}]")) == ["a"]


def obeying_all(told):
    """Every line's first choice, where a later flag may take the place of an earlier one."""
    flags = []
    for line in told:
        choice = re.search(r" with (--field.*?)( \(in place.* for (\w+)\))?, or ", line)
        if choice:
            flags = [flag for flag in flags if f" {choice[3]}=" not in flag] + [choice[1]]
        else:
            flags += re.findall(r"--ignore-column \S*[^\s.]", line)
    return " ".join(flags)


@pytest.mark.parametrize(
    ("record", "template", "expected"),
    [
        (QA | {"hint": ONE, "passage": TWO}, None, f"q\n\n{ONE}\n\n{TWO}>"),
        (QA | {"explanation": ONE, "rationale": TWO}, None, f"⟦{ONE}\n\n{TWO}\n\na>"),
        (QA | {"explanation": ONE, "rationale": TWO}, "qwen3", f"{ONE}\n\n{TWO}\n</think>"),
        (QA | {"long_answer": ONE, "solution": TWO}, None, f"⟦{ONE}\n\n{TWO}>"),
        ({"text": "a", "context": ONE, "solution": TWO}, None, f"⟦{ONE}\n\na<"),
        ([user("q") | {"attached": ONE, "quoted": TWO}, assistant("a")], None, f"q\n\n{ONE}>"),
        ([user("q"), assistant("a", keep=False, use=False), *turns("r", "b")], None, "\na>"),
    ],
)
def test_all_the_advice_of_one_message_can_be_taken_at_once(built, record, template, expected):
    flags = obeying_all(built([record], template=template).told)
    assert expected in built([record], flags, template).texts[0]


def test_a_second_key_of_the_messages_does_not_take_the_first_ones_role(built):
    records = [{"messages": [user("q") | {"attached": ONE, "quoted": TWO}, assistant("a")]}]
    flag = "--field input=messages.attached"
    assert "--field" not in built(records, flag).told[0]
    assert "cannot be joined" in built(records, f"{flag} --field input=messages.quoted").told[0]
