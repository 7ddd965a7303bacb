import gc
import itertools
import os
import signal
import subprocess
import sys
import threading
from dataclasses import dataclass
from functools import lru_cache
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest

from packprep.storage import paths as storage
from tests.support import ROOT, SHARED, sweep_start

# Read on import, here and in every child. TRL would report each trainer that a test makes.
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1")
# torch takes its number of threads from this. Tiny tensors gain nothing from more, and lose much
# when the cores are busy.
os.environ["MKL_NUM_THREADS"] = "1"

_buckets = itertools.count()


@dataclass
class Bucket:
    url: storage.Url
    server: Path
    secret: str = "dummy-secret-key"

    def requests(self):
        """(method, path) of each request since the last call."""
        log = self.server / "requests"
        lines = log.read_text().splitlines()
        log.write_text("")
        return [tuple(line.split(" ", 1)) for line in lines]

    def become_flaky(self):
        (self.server / "flaky").touch()


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s3")
    command = [sys.executable, "-m", "tests.s3_server", str(folder)]
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
            patch.setenv(name, os.devnull)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_ACCESS_KEY_ID", "dummy-key-id")
        patch.setenv("AWS_SECRET_ACCESS_KEY", Bucket.secret)
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
            try:
                patch.setenv(
                    "AWS_ENDPOINT_URL", f"http://127.0.0.1:{int(process.stdout.readline())}"
                )
                storage._filesystem.cache_clear()
                yield folder
            finally:
                process.kill()


@pytest.fixture
def bucket(s3_server):
    """An empty bucket on a real S3 server on loopback. Child processes can reach it too."""
    url = storage.Url(f"s3://bucket-{next(_buckets)}")
    url._call("mkdir")
    yield Bucket(url, s3_server)
    (s3_server / "flaky").unlink(missing_ok=True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not import_module("torch").cuda.is_available():
        pytest.skip("needs a CUDA device")


def pytest_configure():
    # Imports leave millions of objects, and each full collection walks them all.
    gc.set_threshold(100_000)
    # A shell's background jobs ignore Ctrl-C, and so would the builds that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_terminal_summary(terminalreporter, exitstatus):
    if exitstatus == pytest.ExitCode.TESTS_FAILED:
        terminalreporter.write_line(f"SWEEP={sweep_start()} repeats this share of the sweeps.")


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(scope="module", autouse=True)
def frozen():
    """Tests import more as they run, and each Trainer asks for several full collections."""
    gc.collect()
    gc.freeze()


def pytest_addoption(parser):
    parser.addoption(
        "--strict-skips",
        action="store_true",
        help="fail a test that skips for anything but a GPU, its libraries or ../shared",
    )


def _fail_if_stray_skip(node, report):
    """A skip for a package of the dev group, for the Hub or for a mistyped file hides a fault."""
    if report.skipped and node.config.getoption("strict_skips"):
        reason = str(report.longrepr)
        excuses = ["flash-attn", "xformers has no build", *["../shared"] * (not SHARED.exists())]
        if not node.get_closest_marker("gpu") and not any(each in reason for each in excuses):
            report.outcome, report.longrepr = "failed", f"--strict-skips does not allow {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _fail_if_stray_skip(collector, (yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return _fail_if_stray_skip(item, (yield))


@pytest.fixture(autouse=True)
def _seeded():
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def _no_forks():
    def refuse():
        pytest.fail("pytest has threads, so a fork may deadlock. Use processes.in_new_process.")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fork", refuse)
        yield


@pytest.fixture(autouse=True, scope="session")
def _fastokens_loads_each_tokenizer_once():
    """Loading one takes over half of a tiny build's time."""
    from packprep.pipeline.tokenize import engines

    load = lru_cache(maxsize=6)(engines.fastokens.Tokenizer.from_json_str)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            engines, "fastokens", SimpleNamespace(Tokenizer=SimpleNamespace(from_json_str=load))
        )
        yield


@pytest.fixture(autouse=True, scope="session")
def _tokenizers_are_cached_apart_from_the_users(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PACKPREP_TOKENIZER_CACHE", str(tmp_path_factory.mktemp("tokenizer-cache")))
        yield


@pytest.fixture(autouse=True, scope="session")
def _tiny_builds_use_the_engines_of_large_ones():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("packprep.pipeline.tokenize.encoder._WORTH_A_FAST_ENGINE", 0)
        yield


@pytest.fixture(autouse=True, scope="session")
def _one_worker_renders_the_chats_of_all_tiny_builds():
    """Starting one takes longer than such a build. test_confine.py starts its own."""
    from packprep.pipeline.runtime import workers

    start, kept = workers.Worker, threading.local()

    def worker():
        if not hasattr(kept, "worker") or kept.worker.process.poll() is not None:
            kept.worker = start()
        return kept.worker

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(workers, "_confining_worker", worker)
        yield
