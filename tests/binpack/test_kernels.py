"""What must hold from one process, or one machine, to the next."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from packprep import jit
from packprep.binpack.pack import STRATEGIES, pack
from tests.building import hub_file
from tests.support import ROOT

# Reaches every kernel, with arguments of several types.
SCRIPT = """
import json, sys
import numpy as np, xxhash
from packprep import jit
jit.FEW_ITEMS = 0
from packprep.binpack.pack import STRATEGIES, pack
from packprep.binpack.shuffle import permutation

digest = xxhash.xxh64(permutation(1000, 7).astype("<i8").tobytes())
for capacity, max_items, dtype in (200, None, "u1"), (10**6, None, "i4"), (4096, 3, "i8"):
    lengths = (capacity // 5 + np.arange(400) ** 2 * 7919 % (capacity // 3)).astype(dtype)
    for strategy in STRATEGIES:
        packing = pack(lengths, capacity, strategy, max_items, seed=7)
        for part in packing.order, packing.row_offsets, [packing.lower_bound]:
            digest.update(np.asarray(part, "<i8").tobytes())
kernels = {
    f"{name}.{key}": [len(value.compiled.stats.cache_misses), len(value.compiled.signatures)]
    for name, module in list(sys.modules.items()) if name.startswith("packprep.binpack")
    for key, value in vars(module).items() if isinstance(value, jit.Kernel)
}
print(json.dumps({"digest": digest.hexdigest(), "kernels": kernels}))
"""


def run(**variables):
    command = [sys.executable, "-c", SCRIPT]
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=os.environ | variables))


@pytest.fixture(scope="module")
def cold_and_warm(tmp_path_factory):
    # Compiled for a bare processor, without this machine's vector and fused instructions.
    variables = {
        "NUMBA_CACHE_DIR": str(tmp_path_factory.mktemp("cache")),
        "NUMBA_CPU_NAME": "generic",
    }
    return run(**variables), run(**variables)


def test_each_kernel_is_compiled_once_and_a_second_process_compiles_nothing(cold_and_warm):
    cold, warm = cold_and_warm
    assert len(cold["kernels"]) > 10
    assert cold["kernels"] == {name: [1, 1] for name in cold["kernels"]}
    assert [name for name, (compiled, _) in warm["kernels"].items() if compiled] == []


def test_the_bytes_do_not_depend_on_the_processor_or_on_library_versions(cold_and_warm):
    # A change to the search may change this digest, and then every user's shards: do it knowingly.
    assert {result["digest"] for result in (*cold_and_warm, run())} == {"e78d2cb3ed35fb81"}


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_interpreted_kernels_give_the_same_rows(strategy):
    rng = np.random.default_rng(0)
    for seed in range(25):
        capacity = int(rng.choice([50, 4096, 2**40]))
        lengths = rng.integers(1, capacity // rng.integers(1, 6), rng.integers(1, 150))
        arguments = lengths, capacity, strategy, rng.choice([None, 3, 20]), seed
        usual = pack(*arguments)
        with jit.interpreted(False):
            compiled = pack(*arguments)
        assert usual.order.tolist() == compiled.order.tolist()
        assert usual.row_offsets.tolist() == compiled.row_offsets.tolist()


def test_a_small_build_does_not_load_numba(tmp_path):
    code = (
        "import sys, packprep; packprep.build([{'text': 'a ' * n} for n in range(1, 99)], "
        "sys.argv[1], seq_len=512, tokenizer=sys.argv[2]); print('numba' in sys.modules)"
    )
    # A large build would use the piece cache for it.
    tokenizer = hub_file("HuggingFaceTB/SmolLM2-135M-Instruct")
    printed = subprocess.check_output([sys.executable, "-c", code, tmp_path, tokenizer], cwd=ROOT)
    assert printed == b"False\n"
