import errno
import json
import os
import signal
import socket

import psutil
import pytest
from tokenizers import Tokenizer

from packprep import PackprepError
from packprep.pipeline.runtime.executors import Pool
from packprep.pipeline.runtime.tasks import WorkerDied
from packprep.pipeline.runtime.workers import Worker, spare_worker
from tests.building import (
    EOS,
    TINY,
    build_in_pieces,
    expected_documents,
    random_texts,
    read_documents,
    write_jsonl,
)
from tests.pipeline.runtime.sample_tasks import (
    WhoLoaded,
    die,
    fail,
    load,
    run_out_of_processes,
    stall,
)
from tests.support import sweep

TASKS = [WhoLoaded(number) for number in range(8)]


@pytest.fixture(autouse=True)
def no_process_is_left():
    before = set(psutil.Process().children(recursive=True))
    yield
    assert set(psutil.Process().children(recursive=True)) <= before


def run(pool, tasks, work):
    return list(pool.map(tasks, work, lambda amount: None))


def test_one_process_loads_for_all_workers_and_reaps_them(tmp_path):
    with Pool(2) as pool:
        pool.start(load)
        loaders, workers = map(set, zip(*run(pool, TASKS, tmp_path), strict=True))
        assert len(loaders) == 1 and len(workers) == 2 and not loaders & workers
        with pytest.raises(WorkerDied, match="exit status 7"):
            run(pool, [WhoLoaded(8, exit_status=7)], tmp_path)
    assert not any(map(psutil.pid_exists, loaders | workers))


def test_workers_load_for_themselves_what_could_not_be_loaded_ahead(tmp_path):
    with Pool(2) as pool:
        pool.start(fail)
        assert all(loader == worker for loader, worker in run(pool, TASKS, tmp_path))


def test_a_death_while_loading_is_reported(tmp_path):
    with Pool(2) as pool, pytest.raises(WorkerDied, match="exit status 9"):
        pool.start(die)
        run(pool, TASKS, tmp_path)


def test_every_task_that_meets_a_dead_worker_is_told_so(tmp_path):
    with Pool(1) as pool:
        for task in WhoLoaded(0, exit_status=7), WhoLoaded(1):
            with pytest.raises(WorkerDied, match="exit status 7"):
                run(pool, [task], tmp_path)


def test_a_refused_fork_is_explained(tmp_path, capfd):
    with Pool(2) as pool, pytest.raises(WorkerDied, match=r"would not start .* \(no more\)"):
        pool.start(run_out_of_processes)
        run(pool, TASKS, tmp_path)
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.parametrize("advice", sweep(["same command with fewer", "to resume, with fewer"], 2))
def test_fewer_workers_finish_where_the_system_has_room_for_one(tmp_path, monkeypatch, advice):
    parents = set()

    def request_fork(parent, fork_end, request=Worker._request_fork):
        if parent not in parents:
            parents.add(parent)
            return request(parent, fork_end)
        if "resume" not in advice:
            raise OSError(errno.EAGAIN, "no more")
        fork_id = request(parent, fork_end)
        os.kill(fork_id, signal.SIGKILL)
        return fork_id

    monkeypatch.setattr(Worker, "_request_fork", request_fork)
    texts = random_texts(60)
    source, out = write_jsonl(tmp_path / "a.jsonl", texts), tmp_path / "out"
    with pytest.raises(PackprepError, match=f"{advice} --workers"):
        build_in_pieces(source, out, workers=2, engine="hf")
    build_in_pieces(source, out, workers=1, engine="hf")
    assert read_documents(out) == expected_documents(texts)


def test_the_callers_socket_timeout_and_ignored_children_do_no_harm(tmp_path):
    timeout = socket.getdefaulttimeout()
    handler = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    socket.setdefaulttimeout(30)
    try:
        with Pool(2) as pool:
            assert len(run(pool, TASKS, tmp_path)) == len(TASKS)
    finally:
        socket.setdefaulttimeout(timeout)
        signal.signal(signal.SIGCHLD, handler)


def test_ctrl_c_spares_a_worker_that_is_only_starting(capfd):
    worker = Worker()
    worker.process.send_signal(signal.SIGINT)
    assert worker.call(int) == 0 and not capfd.readouterr().err
    assert signal.SIGINT not in signal.pthread_sigmask(signal.SIG_BLOCK, ())
    worker.close()


def test_a_pool_closes_without_waiting_for_its_load():
    with Pool(2) as pool:
        pool.start(stall)


def test_forks_encode_the_long_texts_for_which_fastokens_starts_threads(tmp_path):
    # Threads that started before the fork would be waited for in vain.
    spec = json.loads(TINY.read_text())
    split = {
        "type": "Split",
        "pattern": {"Regex": r"\p{L}+"},
        "behavior": "Isolated",
        "invert": False,
    }
    steps = [split, spec["pre_tokenizer"] | {"use_regex": False}]
    spec["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
    first = Tokenizer.from_file(str(TINY)).get_vocab_size()
    spec["added_tokens"] += [
        spec["added_tokens"][0] | {"id": first + n, "content": f"<{n}{'x' * 700}>"}
        for n in range(100)
    ]
    tokenizer = tmp_path / "tokenizer.json"
    tokenizer.write_text(json.dumps(spec))
    texts = ["the row " * 10_000, "a river " * 10_000]
    source = write_jsonl(tmp_path / "data.jsonl", texts)
    build_in_pieces(source, tmp_path / "out", tokenizer=tokenizer, workers=2, seq_len=1 << 17)
    encode = Tokenizer.from_file(str(tokenizer)).encode
    assert read_documents(tmp_path / "out") == {
        n: [*encode(text).ids, EOS] for n, text in enumerate(texts)
    }


def test_a_pool_takes_the_spare_worker_and_one_that_is_not_taken_ends():
    before = set(psutil.Process().children())
    with spare_worker("json"):
        (spare,) = set(psutil.Process().children()) - before
        with Pool(1):
            assert set(psutil.Process().children()) - before == {spare}
    with spare_worker("json"):
        (spare,) = set(psutil.Process().children()) - before
    assert not spare.is_running()
