import contextlib
import errno
import os
import signal
from pathlib import Path

import psutil
import pytest

import packprep
from packprep import PackprepError
from packprep.formats.manifest import WORK, read_manifest
from packprep.pipeline.build import job as job_module
from packprep.pipeline.runtime.pool import Pool
from packprep.pipeline.stages.encode.task import Encode
from packprep.pipeline.stages.write.shards import WriteShard
from tests.building import (
    TINY,
    build,
    build_in_pieces,
    chatml,
    expected_documents,
    random_chats,
    random_texts,
    read_documents,
    stalled_build,
    stored_bytes,
    write_jsonl,
)

TEXTS = random_texts(300)


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    """The builds that tests kill are real. Those that follow run here, to be watched."""
    monkeypatch.setattr("packprep.pipeline.stages.run.Pool", lambda *_, **__: Pool(0))


@pytest.fixture
def source(tmp_path):
    return write_jsonl(tmp_path / "data.jsonl", TEXTS)


@pytest.fixture
def clean(tmp_path, source):
    build_in_pieces(source, tmp_path / "clean")
    return stored_bytes(tmp_path / "clean")


@pytest.fixture
def runs(monkeypatch):
    names = []
    for kind in (Encode, WriteShard):

        def run(self, *arguments, original=kind.run):
            names.append(self.name)
            return original(self, *arguments)

        monkeypatch.setattr(kind, "run", run)
    return names


def finished_tasks(out):
    return {
        str(file.parent.relative_to(out / WORK)) for file in (out / WORK).glob("*/*/receipt.json")
    }


def assert_gone(processes):
    _, alive = psutil.wait_procs(processes, timeout=0)
    for _ in range(300):
        with contextlib.suppress(psutil.NoSuchProcess):
            if not any(p.status() != psutil.STATUS_ZOMBIE for p in alive):
                return
        _, alive = psutil.wait_procs(alive, timeout=0.1)
    pytest.fail(f"workers outlived their parent: {alive}")


@pytest.mark.parametrize(
    ("point", "count", "how"),
    [
        ("Tokenizing", 6, signal.SIGKILL),
        ("Packing", 1, signal.SIGKILL),
        ("Writing", 3, signal.SIGKILL),
        ("move", 3, signal.SIGKILL),
        ("Tokenizing", 6, signal.SIGINT),
    ],
)
def test_a_killed_build_resumes_to_the_same_bytes(tmp_path, source, clean, runs, point, count, how):
    out = tmp_path / "out"
    with stalled_build(source, out, point, count) as process:
        workers = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(how)
        process.communicate()
    assert len(workers) == (0 if point == "move" else 3)  # With the one that they are forks of
    assert_gone(workers)
    with pytest.raises(PackprepError, match="has not finished"):
        read_manifest(out)

    finished = finished_tasks(out)
    build_in_pieces(source, out)
    assert finished and not finished & set(runs)
    assert stored_bytes(out) == clean and not (out / WORK).exists()


def test_a_killed_worker_stops_the_build_and_costs_only_its_task(tmp_path, source, clean, runs):
    out = tmp_path / "out"
    with stalled_build(source, out, "Tokenizing", 4) as process:
        psutil.Process(process.pid).children()[0].children()[0].kill()
        _, errors = process.communicate()
    assert process.returncode == 1 and "A worker died" in errors and "Traceback" not in errors
    finished = finished_tasks(out)
    build_in_pieces(source, out)
    assert finished and not finished & set(runs) and stored_bytes(out) == clean


def test_a_full_disk_at_any_write_loses_neither_dataset(tmp_path, monkeypatch):
    source, out = write_jsonl(tmp_path / "data.jsonl", TEXTS[:40]), tmp_path / "out"
    versions = []
    for seed in (0, 1):
        build_in_pieces(source, tmp_path / f"clean{seed}", seed=seed)
        versions.append(stored_bytes(tmp_path / f"clean{seed}"))
    budget, write_bytes = [-1], Path.write_bytes

    def write_until_full(path, data):
        budget[0] -= 1
        if budget[0] == 0:
            write_bytes(path, bytes(data)[: len(data) // 2])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))
        return write_bytes(path, data)

    monkeypatch.setattr(Path, "write_bytes", write_until_full)
    build_in_pieces(source, out)
    for failing_write in range(1, 99):
        seed, budget[0] = failing_write % 2, failing_write
        try:
            build_in_pieces(source, out, seed=seed, overwrite=True)
            break
        except PackprepError as error:
            assert "No space left" in str(error)
        visible = {name: data for name, data in stored_bytes(out).items() if WORK not in name}
        assert visible == versions[1 - seed]
        build_in_pieces(source, out, seed=seed, overwrite=True)
        assert stored_bytes(out) == versions[seed]
    assert 12 < failing_write < 98


def test_a_second_build_into_the_folder_is_refused(tmp_path, source, clean):
    with stalled_build(source, tmp_path / "out", "Writing", 1) as process:
        with pytest.raises(PackprepError, match="Another build"):
            build_in_pieces(source, tmp_path / "out", seed=1, overwrite=True)
        process.communicate()
    assert stored_bytes(tmp_path / "out") == clean


@pytest.mark.parametrize("point", ["Tokenizing", "Writing"])
def test_work_from_before_an_edit_is_not_served(tmp_path, point):
    (tmp_path / "in").mkdir()
    write_jsonl(tmp_path / "in/a.jsonl", TEXTS[:150])
    edited = write_jsonl(tmp_path / "in/b.jsonl", TEXTS[150:])
    with stalled_build(tmp_path / "in", tmp_path / "out", point, 8):
        pass
    stat = edited.stat()
    edited.write_text(edited.read_text().replace("row", "now"))
    os.utime(edited, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    build_in_pieces(tmp_path / "in", tmp_path / "out")
    texts = TEXTS[:150] + [text.replace("row", "now") for text in TEXTS[150:]]
    assert read_documents(tmp_path / "out") == expected_documents(texts)


def test_repeating_a_finished_build_does_nothing(tmp_path, runs, caplog):
    out, stats = build(tmp_path, TEXTS)
    stamps = {path: path.stat().st_mtime_ns for path in out.iterdir()}
    runs.clear()
    with caplog.at_level("INFO"):
        assert build(tmp_path, TEXTS)[1] == stats
    assert "already up to date" in caplog.text and not runs
    assert stamps == {path: path.stat().st_mtime_ns for path in out.iterdir()}


@pytest.mark.parametrize("what", ["inputs", "options", "tokenizer", "template"])
def test_a_changed_request_is_never_answered_with_the_old_dataset(tmp_path, what):
    tokenizer, template = tmp_path / "t.json", chatml(tmp_path)
    tokenizer.write_text(TINY.read_text())
    chats, options = random_chats(9), dict(tokenizer=tokenizer, chat_template=template, seq_len=512)
    out, _ = build(tmp_path, chats, **options)
    before = stored_bytes(out)
    if what == "inputs":
        chats.reverse()
    options["seed"] = int(what == "options")
    for name, file in (("tokenizer", tokenizer), ("template", template)):
        if what == name:
            file.write_text(file.read_text().replace("im_start", "im_begin"))
    with pytest.raises(PackprepError, match=f"differs in its {what}"):
        build(tmp_path, chats, **options)
    assert stored_bytes(out) == before
    build(tmp_path, chats, overwrite=True, **options)
    assert stored_bytes(out) != before


def test_overwriting_keeps_the_old_dataset_until_done_and_other_files_for_good(tmp_path, source):
    out = tmp_path / "out"
    build_in_pieces(source, out)
    for name in ("notes.txt", "shard-mine.txt"):
        (out / name).write_text("mine")
    before = stored_bytes(out)
    with pytest.raises(PackprepError, match="line 2"):
        build(tmp_path, ["a", {"text": None}], overwrite=True)
    assert stored_bytes(out) == before
    build(tmp_path, ["a"], overwrite=True)
    assert read_documents(out) == expected_documents(["a"])
    assert (out / "notes.txt").read_text() == (out / "shard-mine.txt").read_text() == "mine"


@pytest.mark.parametrize("name", ["tokenizer.json", "manifest.json"])
def test_a_file_that_packprep_did_not_write_is_not_replaced(tmp_path, source, name):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text("{}")
    with pytest.raises(PackprepError, match="will not be replaced"):
        packprep.build(source, tmp_path / "out", tokenizer=TINY, seq_len=64, overwrite=True)
    assert (tmp_path / "out" / name).read_text() == "{}"


def test_skipping_a_bad_record_reuses_the_work_before_it(tmp_path, runs, monkeypatch):
    monkeypatch.setattr(job_module, "_WORTH_RESUMING", 0)
    source = write_jsonl(tmp_path / "data.jsonl", [*TEXTS, {"text": None}])
    with pytest.raises(PackprepError, match="line 301"):
        build_in_pieces(source, tmp_path / "out")
    runs.clear()
    build_in_pieces(source, tmp_path / "out", on_bad_record="skip")
    assert sum(name.startswith("encode") for name in runs) == 1
    build_in_pieces(source, tmp_path / "clean", on_bad_record="skip")
    assert stored_bytes(tmp_path / "out") == stored_bytes(tmp_path / "clean")


def test_a_template_variable_of_zero_is_not_taken_for_false(tmp_path):
    options = {"chat_template": chatml(tmp_path), "seq_len": 512}
    build(tmp_path, random_chats(2), template_var={"think": 0}, **options)
    with pytest.raises(PackprepError, match="differs in its options"):
        build(tmp_path, random_chats(2), template_var={"think": False}, **options)
