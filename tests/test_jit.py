from packprep.jit import kernel


def test_kernels_run_where_no_cache_can_be_written():
    # Numba can place no cache for a function without a file, as for one in a read-only install.
    assert kernel(eval("lambda x: x + 1"))(1) == 2
