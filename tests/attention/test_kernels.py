"""The calls to the fused kernels, checked without a GPU against stand-ins with their signatures."""

import ast
import inspect
import sys
import types
from importlib.metadata import distributions
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import packprep
from packprep.attention import kernels
from packprep.errors import UsageError
from tests.training import dense_attention, random_qkv

# Each kernel's leading parameters, in order, up to the last one that packprep passes.
SIGNATURES = {
    "flash2": "q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k dropout_p softmax_scale "
    "causal window_size softcap",
    "flash3": "q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k seqused_q seqused_k "
    "softmax_scale causal qv q_descale k_descale v_descale window_size attention_chunk softcap",
    "flash4": "q k v qv cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k min_seqlen_k seqused_q "
    "seqused_k gather_kv_indices page_table softmax_scale causal window_size learnable_sink "
    "softcap",
    "torch-2.10": "query key value cu_seq_q cu_seq_k max_q max_k is_causal",
    "torch-2.11": "query key value cu_seq_q cu_seq_k max_q max_k return_aux scale window_size",
    "torch-2.13": "query key value cu_seq_q cu_seq_k max_q max_k return_aux scale window_size "
    "enable_gqa",
}
SOURCES = {
    "flash2": "flash_attn/flash_attn_interface.py",
    "flash3": "flash_attn_interface.py",
    "flash4": "flash_attn/cute/interface.py",
    "torch": "torch/nn/attention/varlen.py",
}
BOUNDS = [0, 7, 8, 20]


def stand_in(version):
    """Reads its arguments as the real kernel's documentation says they are read."""
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature(
        [inspect.Parameter(name, kind, default=None) for name in SIGNATURES[version].split()]
    )

    def kernel(*args, **kwargs):
        given = signature.bind(*args, **kwargs).arguments
        q, k, v, cu_q, cu_k, max_q, max_k = list(given.values())[:7]
        assert cu_q.dtype == torch.int32 and cu_q.tolist() == cu_k.tolist() == BOUNDS
        assert max_q == max_k == 12
        assert version.startswith("flash") or given.get("enable_gqa") or q.shape == k.shape
        unbounded = None if version == "flash4" else -1
        left, right = given.get("window_size", (unbounded, unbounded))
        assert right in (0, left)
        output = dense_attention(
            *(x.float() for x in (q, k, v)),
            BOUNDS,
            causal=bool(given.get("causal") or given.get("is_causal") or right == 0),
            scale=given.get("softmax_scale") or given.get("scale"),
            window=None if left == unbounded else left + 1,
            softcap=given.get("softcap"),
        )
        return (output, None) if version == "flash4" else output

    kernel.__signature__ = signature
    return kernel


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def set_up(versions, capability=9):
        monkeypatch.setattr(kernels, "_loaded", {})
        monkeypatch.setattr(kernels, "_capability", lambda device: capability)
        for kernel in kernels.KERNELS.values():
            monkeypatch.setitem(sys.modules, kernel.module, types.ModuleType(kernel.module))
        if "flash4" in versions:
            (tmp_path / "flash_attn_4-4.dist-info").mkdir()
            monkeypatch.syspath_prepend(tmp_path)
        for version in versions:
            kernel = kernels.KERNELS[version.split("-")[0]]
            setattr(sys.modules[kernel.module], kernel.function, stand_in(version))

    return set_up


@pytest.mark.parametrize("name", SOURCES)
def test_the_recorded_signatures_are_those_installed(name):
    paths = [path for folder in sys.path if (path := Path(folder, SOURCES[name])).is_file()]
    if not paths or (name == "flash4" and not any(distributions(name="flash-attn-4"))):
        pytest.skip(f"{kernels.KERNELS[name].package} is not installed")
    tree = ast.parse(paths[0].read_text())
    (real,) = (n for n in tree.body if getattr(n, "name", "") == kernels.KERNELS[name].function)
    parameters = " ".join(arg.arg for arg in real.args.args + real.args.kwonlyargs)
    assert any(parameters.startswith(SIGNATURES[v]) for v in SIGNATURES if v.startswith(name))


@pytest.mark.parametrize("version", SIGNATURES)
def test_each_kernel_is_asked_for_the_right_thing(machine, version):
    machine([version])
    qkv = random_qkv(20, dtype=torch.float16)
    cases = [{}, {"causal": False}, {"scale": 0.9}]
    if version != "torch-2.10":
        cases += [{"window": 1}, {"window": 3}, {"window": 3, "causal": False}]
    if version.startswith("flash"):
        cases += [{"softcap": 0.5}]
    for options in cases:
        output = packprep.varlen_attention(
            *qkv, torch.tensor(BOUNDS), 12, backend=version.split("-")[0], **options
        )
        expected = dense_attention(*(x.float() for x in qkv), BOUNDS, **options)
        assert_close(output, expected, atol=0.01, rtol=0)


EVERYTHING = ["flash2", "flash3", "flash4", "torch-2.13"]


@pytest.mark.parametrize(
    ("installed", "capability", "options", "expected"),
    [
        (EVERYTHING, 9, {}, "flash3"),
        (EVERYTHING, 10, {}, "flash4"),
        (EVERYTHING, 8, {}, "flash2"),
        (EVERYTHING, 7, {}, "sdpa"),
        (EVERYTHING, 9, {"dropout": 0.1}, "flash2"),
        (["flash4", "torch-2.13"], 8, {}, "torch"),
        (["torch-2.13"], 9, {"softcap": 30.0}, "sdpa"),
        (["torch-2.10"], 9, {"window": 4}, "sdpa"),
        ([], 9, {}, "sdpa"),
    ],
)
def test_the_best_kernel_that_can_serve_is_chosen(
    machine, installed, capability, options, expected
):
    machine(installed, capability)
    assert packprep.attention_backend(torch.zeros(1, 1, 64).half(), **options) == expected
    assert packprep.attention_backend(torch.zeros(1, 1, 64), **options) == "sdpa"
    assert packprep.attention_backend(torch.zeros(1, 1, 20).half(), **options) == "sdpa"


def test_a_named_kernel_refuses_what_it_cannot_do(machine):
    machine(["torch-2.13"])
    arguments = (*random_qkv(20, dtype=torch.float16), torch.tensor(BOUNDS), 12)
    with pytest.raises(UsageError, match="no softcap"):
        packprep.varlen_attention(*arguments, backend="torch", softcap=3.0)
    with pytest.raises(UsageError, match="needs flash-attn-4"):
        packprep.varlen_attention(*arguments, backend="flash4")


def test_a_broken_install_is_reported_and_passed_over(machine, monkeypatch, tmp_path):
    machine(["torch-2.13"])
    (tmp_path / "flash_attn_interface.py").write_text("raise ImportError('undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    del sys.modules["flash_attn_interface"]
    with pytest.warns(UserWarning, match="undefined symbol"):
        assert packprep.attention_backend(torch.zeros(1, 1, 64).half()) == "torch"


def test_the_early_cute_module_inside_flash_attn_2_is_not_taken_for_version_4(machine, monkeypatch):
    machine(["flash2"])
    monkeypatch.setattr(kernels.metadata, "distributions", lambda name: [])
    sys.modules["flash_attn.cute"].flash_attn_varlen_func = stand_in("flash4")
    assert packprep.attention_backend(torch.zeros(1, 1, 64).half()) == "flash2"
