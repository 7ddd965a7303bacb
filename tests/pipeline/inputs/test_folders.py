"""Each file of a folder is read once and as what it is, or else the user is told."""

import gzip
import io
import tarfile
import zipfile

import pytest

from packprep import PackprepError
from packprep.pipeline.readers.base import Unreadable
from tests.building import build_from, expected_documents, read_documents, turns, write_jsonl
from tests.pipeline.readers.reading import COMPRESSORS, as_jsonl, as_parquet, read, save, texts


@pytest.mark.parametrize("pattern", ["", "/*.txt"])
def test_only_notices_are_taken_for_notices_and_they_are_mentioned(tmp_path, caplog, pattern):
    data = ["NOTICE_PERIOD.txt", "copying-files.txt", "license_plates.txt", "notice-period.txt"]
    for name in (*data, "LICENSE-MIT.txt", "README_zh.txt", "notice.txt"):
        save(tmp_path / name, name)
    assert texts(f"{tmp_path}{pattern}") == data
    assert "3 file(s) look like a README or a licence and were not read" in caplog.text
    assert texts(tmp_path / "notice.txt") == ["notice.txt"]


def test_what_usually_lies_beside_records_gets_no_warning(tmp_path, caplog):
    write_jsonl(tmp_path / "a.jsonl", ["a"])
    for name in ("README.md", "LICENSE", "_SUCCESS", "dataset_info.json"):
        save(tmp_path / name, "no")
    assert texts(tmp_path) == ["a"] and not caplog.text


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT])
def test_an_archive_of_text_is_no_text(tmp_path, caplog, format):
    entry, data = tarfile.TarInfo("a.py"), b"x = 1\n" * 2000
    entry.size = len(data)
    with tarfile.open(tmp_path / "old.tar.gz", "w:gz", format=format) as archive:
        archive.addfile(entry, io.BytesIO(data))
    # A tar file has "ustar" at this very place.
    save(tmp_path / "a.md", spanish := "a" * 256 + "gustar  mucho")
    assert texts(tmp_path) == [spanish] and "old.tar.gz" in caplog.text
    with pytest.raises(PackprepError, match=r"old\.tar\.gz: an archive"):
        texts(tmp_path / "old.tar.gz", format="lines")


LINES = ["some words"] * 500
TAILS = {
    "zeros": bytes(4096),
    "a few zeros": bytes(3),
    "utf-16": "more\r\n\r\na\r\nlines\r\n".encode("utf-16"),
    "utf-16-le": "more\nlines\n".encode("utf-16-le"),
    "utf-16-be": "ещё\nстроки\n".encode("utf-16-be"),
}


@pytest.mark.parametrize("tail", TAILS)
def test_a_tail_of_zeros_or_utf16_is_not_trained(tmp_path, tail):
    data = ("\n\n".join(LINES) + "\n\n").encode() + TAILS[tail]
    for format in ("lines", "paragraphs", "csv"):
        got = texts(save(tmp_path / "a", b"text\n" * (format == "csv") + data), format=format)
        assert got[:500] == LINES and {type(text) for text in got[500:]} == {Unreadable}
    ((_, whole),) = read(save(tmp_path / "a.py", data))
    assert isinstance(whole, Unreadable)


def test_zeros_are_named_with_their_line(tmp_path):
    path = save(tmp_path / "a.txt", ("\n".join(LINES) + "\ncut of").encode() + bytes(99))
    with pytest.raises(PackprepError, match=r"a\.txt, line 501: it holds zero bytes"):
        build_from(path, tmp_path / "out")


def test_zeros_that_pad_fields_stay_text(tmp_path):
    lines = [*LINES, "Ann\0\0\0,\0\0\0\0\0\0,Leeds\0"]
    assert texts(save(tmp_path / "a.txt", "\n".join(lines))) == lines


def test_raw_files_beside_a_built_dataset_are_mentioned(tmp_path, caplog):
    folder = tmp_path / "in/built"
    build_from([{"text": "old"}], folder)
    save(folder / "README.md", "no")
    build_from(folder, tmp_path / "quiet")
    assert not caplog.text

    new = write_jsonl(folder / "new.jsonl", ["new"])
    write_jsonl(tmp_path / "in/a.jsonl", ["a"])
    warning = f"1 file(s) lie in the folder of a finished dataset and were not read, such as {new}"
    for given, expected in [(folder, ["old"]), (folder.parent, ["a"])]:
        caplog.clear()
        build_from(given, tmp_path / "out", overwrite=True)
        assert read_documents(tmp_path / "out") == expected_documents(expected)
        assert warning in caplog.text
    build_from([folder, new], tmp_path / "both")
    assert read_documents(tmp_path / "both") == expected_documents(["old", "new"])


@pytest.mark.parametrize("pattern", ["", "/*"])
@pytest.mark.parametrize("how", ["symlink", "hardlink", "folder", *COMPRESSORS])
def test_the_same_data_under_two_names_is_read_once(tmp_path, caplog, how, pattern):
    file = write_jsonl(tmp_path / "v1/b.jsonl", ["b"])
    write_jsonl(tmp_path / "v1/c.jsonl", ["c"])
    if how == "folder":
        (copy := tmp_path / "v2").symlink_to(file.parent)
    elif how in COMPRESSORS:
        copy = save(tmp_path / "v1/b.jsonl.gz", COMPRESSORS[how](file.read_bytes()))
    else:
        getattr(copy := tmp_path / f"v1/{'a' if how == 'symlink' else 'd'}.jsonl", f"{how}_to")(
            file
        )
    assert texts(f"{tmp_path}{pattern}") == ["b", "c"]
    assert f"same data as another and were not read, such as {copy}" in caplog.text
    assert f"(as {file})" in caplog.text

    with pytest.raises(PackprepError, match=r"packed more than once.*--no-strict"):
        texts([file, copy], strict=True)
    assert texts([file, copy], strict=False)[:2] == ["b", "b"]


def test_files_that_only_look_like_copies_are_all_read(tmp_path, caplog):
    save(tmp_path / "a.txt", "same\n" * 20_000 + "new")
    save(tmp_path / "a.txt.gz", gzip.compress(b"same\n" * 20_000 + b"old"))
    for name in ("b.txt", "c.txt"):
        save(tmp_path / name, "equal")
    got = [text for text in texts(tmp_path, format="lines", strict=False) if text != "same"]
    assert got == ["new", "old", "equal", "equal"] and len(caplog.records) == 1
    assert "look like two forms of one file" in caplog.text


def test_the_advice_for_one_file_in_another_encoding_spares_the_others(tmp_path):
    save(tmp_path / "in/a.txt", "naïve")
    odd = save(tmp_path / "in/b.txt", "café".encode("cp1252"))
    with pytest.raises(PackprepError, match=r"b\.txt, line 1: .*iconv -f cp1252 -t utf-8") as error:
        build_from(tmp_path / "in", tmp_path / "out")
    assert "--encoding is for inputs that all have one encoding" in str(error.value)
    save(odd, odd.read_text("cp1252"))
    assert texts(tmp_path / "in") == ["naïve", "café"]


A, B = as_jsonl([{"text": "a"}]), as_jsonl([{"text": "b"}])


def zipped(name, data):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(name, data)
    return file.getvalue()


def fill(folder, files):
    return [save(folder / name, data) for name, data in files.items()]


@pytest.mark.parametrize(
    ("others", "message"),
    [
        ({"part-00001": B}, "part-00001 holds records"),
        ({"a.jsonl.1.gz": gzip.compress(B.encode())}, "1.gz holds records"),
        ({"000000_0": as_parquet([{"text": "b"}])}, "000000_0 holds records"),
        ({f"pages/{n}.md": "b" for n in range(3)}, "3 documents, such as .*0.md"),
    ],
)
def test_data_that_would_be_left_out_stops_the_build_until_it_is_named(tmp_path, others, message):
    save(tmp_path / "a.jsonl", A)
    paths = fill(tmp_path, others)
    with pytest.raises(PackprepError, match=f"{message}.*as inputs too"):
        texts(tmp_path, strict=True)
    assert texts([tmp_path, *paths], strict=True) == ["a", *["b"] * len(paths)]
    assert texts(tmp_path, strict=False) == ["a"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.jsonl": A, "more.zip": zipped("b.jsonl", B)}, "more.zip may hold data"),
        ({"a.txt": "a"} | {f"{n}.pdf": b"%PDF\0\1" for n in range(3)}, "Convert them to text"),
        ({"a.md": "a"} | {f"{n}.pdf": b"%PDF\0\1" for n in range(3)}, "Convert them to text"),
        ({"a.jsonl": A, "a.parquet": as_parquet([{"text": "a"}])}, "two forms of one file"),
        (
            {"a.jsonl": as_jsonl([{"messages": turns("a", "b")}]), "ids.txt": "17"},
            "ids.txt is plain text, unlike",
        ),
    ],
)
def test_other_doubts_about_a_folder_are_settled_by_naming_the_files(tmp_path, files, message):
    wanted, *_ = fill(tmp_path, files)
    with pytest.raises(PackprepError, match=message):
        texts(tmp_path, strict=True)
    assert len(texts(wanted, strict=True)) == 1


@pytest.mark.parametrize("ending", ["py", "md"])
def test_a_project_is_not_taken_for_its_fixture(tmp_path, ending):
    fill(tmp_path, {f"src/{n}.{ending}": "x = 1\n" * 9 for n in range(3)} | {"tests/a.jsonl": A})
    with pytest.raises(PackprepError, match="--format files"):
        texts(tmp_path, strict=True)
    assert len(texts(tmp_path, strict=True, format="files")) == 4
    save(tmp_path / "tests/a.jsonl", A * 200)
    assert texts(tmp_path, strict=True) == ["a"] * 200


def test_what_lies_in_an_ordinary_folder_does_not_stop_the_build(tmp_path):
    files = {"a.jsonl": A, "a.jsonl.bak": B, "run.log": B, "a.jsonl.md5": "0", "notes.txt": "no"}
    files |= {"download.zip": zipped("a.jsonl", A), "images.tar.gz": "x" * 99, "images/0.png": "x"}
    files |= {"requirements.txt": "no", "datasheet.md": "no", "look.ipynb": '{\n "text": []}'}
    fill(tmp_path, files | {f"papers/{n}.pdf": "x" * 99 for n in range(3)})
    assert texts(tmp_path, strict=True) == ["a"]


LONG = "A line of text that is a document and goes on for a while."


@pytest.mark.parametrize(
    ("lines", "message"),
    [([LONG] * 3, "was taken as the header"), ([LONG] * 9 + ["text", LONG], "the lines above it")],
)
def test_a_column_without_a_header_stops_until_it_has_one(tmp_path, lines, message):
    with pytest.raises(PackprepError, match=f"{message}.*make `text` the file's first line"):
        texts(save(tmp_path / "a.csv", "\n".join(lines)), strict=True)
    assert texts(save(tmp_path / "a.csv", "\n".join(["text", *lines])), strict=True) == lines


@pytest.mark.parametrize("head", ["Review Text", "My corpus\nMade in May\n\ntext"])
def test_a_columns_name_or_title_is_no_document(tmp_path, head):
    assert texts(save(tmp_path / "a.csv", f"{head}\n{LONG}"), strict=True) == [LONG]
