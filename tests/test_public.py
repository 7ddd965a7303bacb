"""The public names are promises. Adding one here is a decision; changing one breaks users."""

import inspect
import subprocess
import sys

import pytest

import packprep
from tests.support import ROOT, write_dataset

# PackedBatch and PackedPart come from datasets and loaders: their constructors are not public.
FUNCTIONS = {
    "PackedArrowDataset": (
        "path, *, shared_prefixes=False, exclude=(), shuffle_window=None, cache_dir=None, "
        "cache_bytes=21474836480"
    ),
    "PackedLoader": (
        "dataset, rows_per_batch=4, *, samples_per_step=None, max_tokens=None, "
        "seed=0, rank=None, world_size=None, num_workers=0, "
        "accumulation_steps=1, shuffle=True, drop_last=False, balance=False, "
        "static_shapes=False, pin_memory=False, prefetch_factor=2, context_parallel=None, "
        "layout='contiguous', restart=None, average='token', **_from_lightning"
    ),
    "attention_backend": "q, *, v=None, window=None, softcap=None, sinks=None, dropout=0.0",
    "build": (
        "inputs, output, *, tokenizer=None, seq_len=None, kind='auto', field=(), format='auto', "
        "encoding=None, config=None, split=None, overflow=None, max_doc_len=None, "
        "train_on='assistant', chat_template=None, template_var=(), template_date='2026-01-01', "
        "eos_token=None, special_tokens=None, strategy='optimal', max_docs_per_row=None, "
        "align=1, on_bad_record='error', engine='auto', seed=0, workers=None, scheduler=None, "
        "overwrite=False, keep_column=(), ignore_column=(), strict=True, "
        "empty_thinking='train', work_dir=None, image_root=None, allow_outside_images=False, "
        "processor_option=(), validation=None, drop_duplicates=False, share_prefixes=False, "
        "exclude=None, where=(), max_tokens=None, fim=None, keep_order=False, skip_seen=None"
    ),
    "check_model": "model, dataset, *, tokenizer=None, max_tokens=None",
    "collate": "batches",
    "collate_for_transformers": "rows, config=None",
    "context_parallel_attention": "q, k, v, part, group=None, **options",
    "load": "path, *, validation=False, exclude=(), **options",
    "mix": (
        "datasets, weights, *, by='rows', rows=None, max_repeats=None, allow_different_eos=False"
    ),
    "pack": "lengths, capacity, strategy='optimal', max_items=None, seed=0",
    "pack_samples": "samples, max_tokens, share_prefixes=False",
    "pack_steps": "trainer",
    "prepare": "model, backend='auto', *, check_tokenizer=True",
    "read_rows": "path, *, cache_dir=None, cache_bytes=21474836480",
    "segment_logprobs": "logits, batch",
    "loss": "model, batch, *, group=None",
    "token_logprobs": "model, batch, *, group=None",
    "varlen_attention": (
        "q, k, v, cu_seqlens, max_seqlen, *, causal=True, scale=None, window=None, "
        "softcap=None, sinks=None, dropout=0.0, backend='auto'"
    ),
}

# Of each class, or of what the function returns.
MEMBERS = {
    "PackedArrowDataset": {
        "names",
        "pairs",
        "path",
        "select(rows)",
        "seq_len",
        "tokenizer()",
        "vocab_size",
    },
    "mix": {
        "datasets",
        "names",
        "pairs",
        "repeats",
        "select(rows)",
        "seq_len",
        "tokenizer()",
        "vocab_size",
    },
    "PackedBatch": {
        "align",
        "columns",
        "cu_seqlens",
        "desirable",
        "doc_ids",
        "doc_offsets",
        "image_ids",
        "input_ids",
        "labels",
        "loss_scale",
        "loss_weights",
        "max_seqlen",
        "num_targets",
        "pairs",
        "pixels",
        "position_ids",
        "prefix_lengths",
        "source_ids",
        "static_shapes",
        "step_segments",
        "step_targets",
        "world_size",
        "as_rows()",
        "attention(q, k, v, **options)",
        "for_flex_attention(*, causal=True, window=None)",
        "for_megatron()",
        "for_sdpa(*, causal=True, window=None)",
        "for_transformers(config=None)",
        "for_ulysses(world_size)",
        "for_xformers(*, causal=True, window=None)",
        "pin_memory()",
        "shard(rank, world_size, layout='contiguous')",
        "to(device, non_blocking=False)",
    },
    "PackedPart": {
        "batch",
        "columns",
        "cu_seqlens",
        "input_ids",
        "layout",
        "loss_scale",
        "max_seqlen",
        "num_targets",
        "position_ids",
        "rank",
        "shift_columns",
        "shift_labels",
        "shift_weights",
        "token_doc_ids",
        "world_size",
        "for_megatron()",
        "for_ring_flash_attn(*, group=None)",
        "for_transformers(config=None, *, group=None)",
        "pin_memory()",
        "to(device, non_blocking=False)",
        "unshard(outputs)",
    },
    "PackedLoader": {
        "accumulation_steps",
        "dataset",
        "epoch",
        "rank",
        "rows_per_batch",
        "step",
        "step_ended",
        "steps_per_epoch",
        "world_size",
        "balance_report(steps=1000)",
        "documents_at(step)",
        "load_state_dict(state, allow_changes=False)",
        "skip(steps)",
        "state_dict()",
        # What frameworks ask of a DataLoader
        *("batch_sampler", "batch_size", "multiprocessing_context", "num_workers", "sampler"),
        *("persistent_workers", "pin_memory", "check_worker_number_rationality()"),
    },
    "pack": {"lower_bound", "num_rows", "order", "row_offsets", "sizes", "starts"},
    "read_rows": {"seq_len"},
    "check_model": {"figures", "notes", "passed", "problems"},
}


def parameters(function):
    """As in the source, without the annotations and `self`."""
    own = inspect.signature(function).parameters.values()
    bare = [parameter.replace(annotation=inspect.Parameter.empty) for parameter in own]
    return str(inspect.Signature(bare))[1:-1]


def members(value):
    """Each public attribute's name, with its parameters if it is a method."""
    found = {name: getattr(value, name) for name in dir(value) if not name.startswith("_")}
    return {f"{n}({parameters(m)})" if inspect.ismethod(m) else n for n, m in found.items()}


@pytest.fixture(scope="module")
def instances(tmp_path_factory):
    from packprep.models.check import CheckReport

    dataset = packprep.PackedArrowDataset(
        write_dataset(tmp_path_factory.mktemp("d"), [[[1, 2]]], 2)
    )
    return {
        "PackedArrowDataset": dataset,
        "mix": packprep.mix([dataset], [1]),
        "PackedBatch": dataset[0],
        "PackedPart": dataset[0].shard(0, 1),
        "PackedLoader": packprep.PackedLoader(dataset),
        "read_rows": packprep.read_rows(dataset.path),
        "pack": packprep.pack([], 1),
        "check_model": CheckReport(problems=[], notes=[]),
    }


def test_the_names():
    assert sorted(packprep.__all__) == sorted({*FUNCTIONS, *MEMBERS, "PackprepError"})
    assert set(dir(packprep)) == {*packprep.__all__, "__version__"}
    assert issubclass(packprep.PackprepError, Exception)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_signatures(name):
    # The order of those after the star means nothing.
    found, wanted = (x.split("*, ") for x in (parameters(getattr(packprep, name)), FUNCTIONS[name]))
    assert found[0] == wanted[0]
    assert sorted(found[-1].split(", ")) == sorted(wanted[-1].split(", "))


@pytest.mark.parametrize("name", MEMBERS)
def test_the_members(instances, name):
    assert members(instances[name]) == MEMBERS[name]


def test_type_checkers_see_every_name():
    source = inspect.getsource(packprep)
    assert [name for name in packprep.__all__ if f"{name} as {name}" not in source] == []


def test_loading_data_leaves_the_compiler_unloaded_and_it_still_works_afterwards():
    code = """if True:
        import sys, torch
        loaded = set(sys.modules)
        import packprep
        for options in ({}, {"samples_per_step": 2}):
            data = packprep.load("tests/fixtures/v3/recipe")
            batch = next(iter(packprep.PackedLoader(data, **options)))
            batch.as_rows(), batch.for_transformers(), batch.for_sdpa(), batch.shard(0, 1)
        print([name for name in sys.modules.keys() - loaded if name.startswith("torch")])
        qkv = torch.randn(3, len(batch.input_ids), 2, 4)
        compiled = torch.compile(batch.attention, backend="eager", fullgraph=True)
        torch.testing.assert_close(compiled(*qkv), batch.attention(*qkv))
    """
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "[]\n"


def test_importing_the_package_loads_no_library():
    code = "import sys, packprep; print({'numpy', 'pyarrow', 'torch', 'numba'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "set()\n"
