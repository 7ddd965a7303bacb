"""The masks for other kernels, against attention from its definition."""

import platform
import sys

import pytest
import torch
from torch.nn import functional
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.testing import assert_close

import packprep
from packprep.errors import UsageError
from tests.training import dense_attention, random_qkv, stored

OPTIONS = [{}, {"causal": False}, {"window": 3}, {"window": 300}, {"window": 260, "causal": False}]
each_option = pytest.mark.parametrize("options", OPTIONS, ids=str)


@pytest.fixture
def batch(tmp_path):
    """Static, so it ends in padding and in empty segments."""
    dataset = stored(tmp_path, [[[1] * n for n in (1, 127, 520, 5, 200)]], 900)
    return next(iter(packprep.PackedLoader(dataset, 1, static_shapes=True)))


def assert_attends(attend, batch, options, device="cpu", dtype=torch.float32, atol=1e-5):
    qkv = [x.detach() for x in random_qkv(900, 2, 2, 16, dtype=dtype)]
    output = attend(*(x.to(device).transpose(0, 1)[None] for x in qkv))[0].transpose(0, 1)
    expected = dense_attention(*(x.float() for x in qkv), batch.cu_seqlens.tolist(), **options)
    assert_close(output.cpu().float(), expected, atol=atol, rtol=0)


@each_option
def test_the_sdpa_mask_keeps_segments_apart(batch, options):
    mask = batch.for_sdpa(**options)
    assert_attends(lambda *qkv: functional.scaled_dot_product_attention(*qkv, mask), batch, options)


@each_option
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_the_flex_block_mask_is_the_one_that_torch_would_make(batch, options):
    mask = batch.for_flex_attention(**options)
    assert_attends(lambda *qkv: flex_attention(*qkv, block_mask=mask), batch, options)
    # Uncompiled, flex attention ignores the lists of blocks, so compare those with torch's.
    expected = create_block_mask(mask.mask_mod, None, None, 900, 900, device="cpu")
    assert torch.equal(mask.to_dense(), expected.to_dense())
    assert torch.equal(mask.full_kv_num_blocks, expected.full_kv_num_blocks)
    assert torch.equal(mask.full_kv_indices, expected.full_kv_indices)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [OPTIONS[0], OPTIONS[-1]], ids=str)
def test_the_flex_block_mask_serves_the_compiled_kernel(batch, options):
    mask, kernel = batch.to("cuda").for_flex_attention(**options), torch.compile(flex_attention)
    assert_attends(
        lambda *qkv: kernel(*qkv, block_mask=mask), batch, options, "cuda", torch.float16, 5e-3
    )


@pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="xformers has no build here"
)
@pytest.mark.parametrize("options", OPTIONS[:-1], ids=str)
def test_the_xformers_bias_keeps_segments_apart(batch, options):
    bias = batch.for_xformers(**options).materialize((900, 900))
    assert_attends(lambda *qkv: functional.scaled_dot_product_attention(*qkv, bias), batch, options)


def test_a_two_way_window_is_left_to_varlen_attention(batch):
    options = {"causal": False, "window": 4}
    with pytest.raises(UsageError, match=r"two-way window.*Use varlen_attention"):
        batch.for_xformers(**options)
    qkv = random_qkv(900)
    output = packprep.varlen_attention(*qkv, batch.cu_seqlens, batch.max_seqlen, **options)
    assert_close(output, dense_attention(*qkv, batch.cu_seqlens.tolist(), **options))
