"""Every installed attention kernel against the CPU path in float32: its error, time and memory.

python benchmarks/attention.py
python benchmarks/attention.py --backend hub-flash2 --backend hub-flash3

Times are for a forward and a backward pass. The gain is over the `sdpa` loop on the same device.
The exit status is 1 if a kernel gives a wrong result or raises.
"""

import argparse
import os
import time
from functools import partial
from unittest import mock

import numpy as np
import torch

import packprep
from packprep.attention.kernels import AUTOMATIC
from packprep.attention.varlen import keyed_attention
from packprep.prefixes.keys import SegmentKeys

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LIMIT = 4 * torch.finfo(torch.bfloat16).eps
CASES = {
    "causal": {},
    "two-way": {"causal": False},
    "window": {"window": 128},
    "softcap": {"softcap": 2.0},
    "sinks, window": {"sinks": True, "window": 128, "dims": (64, 64)},
    "heads of 192 and 128": {"dims": (192, 128)},
    "deterministic": {"deterministic": True},
    "shared prefixes": {"shared": True},
    "shared prefixes, window": {"shared": True, "window": 128},
    "static shapes": {"empty": 1000},
    "compiled, static shapes": {"empty": 1000, "compiled": True},
}


def problem(tokens, heads, dims=(128, 128), empty=0, sinks=False):
    """cu_seqlens, the gradient of the output, and the inputs by name."""
    lengths = np.random.default_rng(0).lognormal(5.5, 1, tokens).astype(int) + 1
    ends = np.unique(lengths.cumsum().clip(max=tokens))
    torch.manual_seed(0)
    shapes = {"q": (tokens, heads, dims[0])}
    shapes |= {"k": (tokens, heads // 4, dims[0]), "v": (tokens, heads // 4, dims[1])}
    shapes |= {"sinks": (heads,)} if sinks else {}
    inputs = {name: torch.randn(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}
    pull = torch.randn(tokens, heads, dims[1], dtype=torch.bfloat16)
    return torch.tensor([0, *ends, *[tokens] * empty], dtype=torch.int32), pull, inputs


def with_prefixes(bounds, device):
    """Attention in which every second segment has the one before it as its prefix."""
    spans = [torch.arange(bounds[n - n % 2], bounds[n + 1]) for n in range(len(bounds) - 1)]
    sizes = torch.tensor([0, *map(len, spans)])
    keys, longest = (
        SegmentKeys(torch.cat(spans), sizes.cumsum(0).int()).to(device),
        int(sizes.max()),
    )
    return lambda max_seqlen, **others: keyed_attention(longest=longest, keys=keys, **others)


def step(backend, device, dtype, cu_seqlens, pull, inputs, compiled=False, shared=False, **options):
    """A function that gives the output and every gradient."""
    inputs = {name: x.to(device, dtype).requires_grad_() for name, x in inputs.items()}
    longest, pull = int(cu_seqlens.diff().max()), pull.to(device, dtype)
    attend = with_prefixes(cu_seqlens.tolist(), device) if shared else packprep.varlen_attention
    if compiled:
        torch.compiler.reset()
        compiler = "inductor" if device == "cuda" else "aot_eager"
        attend = torch.compile(attend, fullgraph=True, backend=compiler)
    attend = partial(attend, cu_seqlens=cu_seqlens.to(device), max_seqlen=longest, **options)

    def run():
        output = attend(**inputs, backend=backend)
        return output.detach(), *torch.autograd.grad(output, list(inputs.values()), pull)

    return run


def milliseconds(run, repeats):
    for count in (1, repeats):  # The first round warms up.
        start = time.perf_counter()
        for _ in range(count):
            last = run()[-1]
        last.sum().item()  # Waits for the GPU.
    return (time.perf_counter() - start) / repeats * 1000


def peak_mib(run):
    if DEVICE == "cpu":
        return ""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return f"{(torch.cuda.max_memory_allocated() - before) / 2**20:,.0f}"


def compare(case, backends, args):
    """Prints a line for each backend, and returns how many failed."""
    options = dict(CASES[case])
    shape = {name: options.pop(name) for name in ("dims", "empty", "sinks") if name in options}
    repeatable = options.pop("deterministic", False)
    small, large = (
        problem(min(args.tokens, 2048), 8, **shape),
        problem(args.tokens, args.heads, **shape),
    )
    expected = step("sdpa", "cpu", torch.float32, *small, **options | {"compiled": False})()
    failures, baseline = 0, None
    for backend in backends:
        try:
            with mock.patch.dict(os.environ, FLASH_ATTENTION_DETERMINISTIC=str(int(repeatable))):
                # Uncompiled first, so that a refusal is not wrapped in the compiler's own error.
                step(backend, DEVICE, torch.bfloat16, *small, **options | {"compiled": False})()
                actual = step(backend, DEVICE, torch.bfloat16, *small, **options)()
                run = step(backend, DEVICE, torch.bfloat16, *large, **options)
                taken, peak = milliseconds(run, args.repeats), peak_mib(run)
                varies = (
                    repeatable and "flash" in backend and not all(map(torch.equal, run(), run()))
                )
        except Exception as error:
            refused = isinstance(error, packprep.PackprepError) and "cannot run" in str(error)
            failures += not refused
            reason = str(error).strip().partition("\n")[0]
            print(f"| {case} | {backend} | {'' if refused else 'FAILED: '}{reason} | | | |")
            continue
        pairs = zip(actual, expected, strict=True)
        error = torch.stack([(a.cpu() - b).abs().max() / b.abs().max() for a, b in pairs]).max()
        verdict = " FAILED" if not error <= LIMIT else " FAILED: not repeatable" * varies
        failures, baseline = failures + bool(verdict), baseline or taken
        figures = f"{error:.1e}{verdict} | {taken:.2f} | {baseline / taken:.1f} | {peak}"
        print(f"| {case} | {backend} | {figures} |", flush=True)
    return failures


def usable(backend):
    """On a plain call. What is not is named once, and left out."""
    try:
        step(backend, DEVICE, torch.bfloat16, *problem(64, 4))()
    except Exception as error:
        if isinstance(error, packprep.PackprepError) and "cannot run" in str(error):
            print(f"Left out. {error}")
            return False
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", action="append", default=[], help="one more, as hub-flash2")
    parser.add_argument("--case", action="append", choices=CASES, help="only this; repeatable")
    parser.add_argument("--tokens", type=int, default=32_768 if DEVICE == "cuda" else 1024)
    parser.add_argument("--heads", type=int, default=32 if DEVICE == "cuda" else 4)
    parser.add_argument("--repeats", type=int, default=10 if DEVICE == "cuda" else 1)
    args = parser.parse_args()

    backends = list(filter(usable, dict.fromkeys(["sdpa", *AUTOMATIC, *args.backend])))
    where = torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU"
    print(f"\n{where}, torch {torch.__version__}, {args.tokens:,} tokens, {args.heads} heads\n")
    print(f"| case | backend | error (limit {LIMIT:.1e}) | ms | gain | peak MiB |")
    print("|---|---|---|--:|--:|--:|")
    failures = sum(compare(case, backends, args) for case in args.case or CASES)
    if failures:
        raise SystemExit(f"{failures} failed.")


if __name__ == "__main__":
    main()
