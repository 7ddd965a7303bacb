import re

import pytest

from packprep import PackprepError
from packprep.cli.viewer import Viewer
from tests.building import build, chatml, turns
from tests.cli.calling import call


def shown(paragraphs):
    return "\n".join(paragraphs)


def test_a_piped_row_marks_trained_text_and_names_file_and_line(tmp_path, capsys):
    chats = [{"id": "first", "messages": turns("ask 雨", "say 🙂")}]
    out, _ = build(tmp_path, chats, chat_template=chatml(tmp_path))
    printed = call(capsys, "show", out, "--row", 0).stdout
    assert "tokens, 1 segment. " in printed
    assert f"doc 0, {tmp_path}/data.jsonl:1 (id first)" in printed
    assert "│ ask 雨<|im_end|>\n│ <|im_start|>assistant\n│ ⟦say 🙂<|im_end|>\n│ ⟧" in printed
    assert "\x1b" not in printed
    assert "\x1b[30;42msay 🙂" in shown(Viewer(out, colour=True).show_row(0))


def test_a_split_document_is_shown_in_order_and_a_dropped_one_with_its_reason(tmp_path):
    out, _ = build(tmp_path, ["".join(f"{i:03}" for i in range(30)), ""], seq_len=30)
    viewer = Viewer(out, colour=False)
    lines = shown(viewer.show_document(0)).splitlines()
    text = "".join(line[2:] for line in lines if line.startswith("│")).replace("⟦", "")
    assert text.replace("⟧", "") == "".join(f"{i:03}" for i in range(30)) + "<|endoftext|>"
    assert "dropped: empty" in shown(viewer.show_document(1))
    with pytest.raises(PackprepError, match="has 0 to 1"):
        list(viewer.show_document(2))


def test_spaces_around_an_id_do_not_count_as_they_do_not_for_exclude(tmp_path):
    records = [{"id": name, "text": "the row"} for name in (" a\t", "a b", "a", None)]
    viewer = Viewer(build(tmp_path, records)[0], colour=False)
    for wanted in ("a", " a\n"):
        assert re.findall(r"^Doc (\d)", shown(viewer.show_records(wanted)), re.M) == ["0", "2"]
    with pytest.raises(PackprepError, match="no record has the id ''"):
        list(viewer.show_records(""))


def test_an_id_is_found_where_the_error_points(tmp_path, capsys):
    records = [{"key": f"k{n}", "text": f"row {n}"} for n in range(2)]
    out, _ = build(tmp_path / "a", records)
    assert "--field id=COLUMN" in call(capsys, "show", out, "--id", "k0").stderr
    out, _ = build(tmp_path / "b", records, field={"id": "key"}, validation=1)
    errors = {key: call(capsys, "show", out, "--id", key).stderr for key in ("k0", "k1")}
    (held_out,) = [key for key in errors if str(out / "validation") in errors[key]]
    assert f"(id {held_out})" in call(capsys, "show", out / "validation", "--id", held_out).stdout


def test_content_can_neither_drive_the_terminal_nor_forge_marks(tmp_path):
    record = {"id": "\x1b]0;x\x07", "prompt": "\x1b[2J⟦no⟧\r\n── fake", "completion": " yes"}
    printed = shown(Viewer(build(tmp_path, [record])[0], colour=False).show_row(0))
    assert "\x1b" not in printed and "\r" not in printed and "⟦no" not in printed
    assert "\n│ ── fake⟦ yes" in printed
