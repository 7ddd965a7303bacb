import errno

import pytest
from numba.core.caching import IndexDataCacheFile

from packprep.jit import before_compiling, kernel


def test_kernels_run_where_no_cache_can_be_written():
    # Numba can place no cache for a function without a file, as for one in a read-only install.
    assert kernel(eval("lambda x: x + 1"))(1) == 2


def kernel_from(file, body):
    source = f"def f(x):\n    return {body}\n"
    if not file.exists() or file.read_text() != source:
        file.write_text(source)
    names = {"__name__": __name__}
    exec(compile(source, file, "exec"), names)
    return kernel(names["f"])


@pytest.mark.parametrize("step", ["_load_index", "_save_index", "_save_data"])
def test_a_failing_cache_neither_stops_a_kernel_nor_serves_old_code(tmp_path, monkeypatch, step):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    assert kernel_from(tmp_path / "k.py", "x + 1")(1) == 2
    with monkeypatch.context() as patch:
        patch.setattr(IndexDataCacheFile, step, fail)
        assert kernel_from(tmp_path / "k.py", "x + 100")(1) == 101
    assert kernel_from(tmp_path / "k.py", "x + 100")(1) == 101


def test_a_working_cache_is_used_and_only_compiling_is_told_of(tmp_path):
    first, told = kernel_from(tmp_path / "k.py", "x + 1"), []
    again = kernel(first.function)
    for own in (first, again):
        with before_compiling(lambda own=own: told.append(own)):
            assert own(1) == 2
    assert told == [first] and again.compiled.stats.cache_hits.total() == 1
