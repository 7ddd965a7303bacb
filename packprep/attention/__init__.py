"""Attention that keeps a row's segments apart, on the best kernel at hand.

With cu_seqlens [0, 3, 5], tokens 0 to 2 see only each other, and so do 3 and 4. `varlen` picks the
first of `kernels` that passes its `trial`, and `fused` makes the call. Failing that, `segment_sdpa`
loops over the segments. `opaque` hides from torch.compile what it cannot trace. `prefixes` gathers
keys that segments share. `masks` gives the same boundaries to those who call a kernel themselves.
"""
