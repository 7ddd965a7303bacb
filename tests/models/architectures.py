"""Writes docs/models.md's table of models: python -m tests.models.architectures"""

import copy
import tempfile
from collections import defaultdict

import torch
import transformers

import packprep
from packprep.models.loading import auto_class
from tests.pages import rewrite_table
from tests.support import ROOT
from tests.training import SIZES, random_rows, stored

PAGE = ROOT / "docs" / "models.md"
TOKENS = 40
WINDOW = {"sliding_window": 4}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_chunk_size": 8}
NO_KERNELS = {"use_mamba_kernels": False}
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 8}
DELTA = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8}
MROPE = {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}}
LLAMA4 = {"attention_chunk_size": 4, "no_rope_layers": [1, 0], "floor_scale": 8}
GEMMA4 = {
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "global_head_dim": 16,
    "vocab_size_per_layer_input": 64,
    "hidden_size_per_layer_input": 8,
    "initializer_range": 0.05,  # It does not scale its scores, which magnifies rounding.
}
NEMOTRON = {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 4, "n_groups": 1}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}

# Windows and chunks are shorter than the test's segments, so that they matter.
ARCHITECTURES = {
    "llama": {},
    "llama4_text": {"head_dim": 8, "intermediate_size_mlp": 16} | LLAMA4,
    "mistral": WINDOW,
    "mixtral": WINDOW,
    "qwen2": {},
    "qwen2_moe": WINDOW | EXPERTS | {"use_sliding_window": True, "num_experts": 4},
    "qwen3": {},
    "qwen3_moe": EXPERTS | {"num_experts": 4},
    "qwen2_5_vl": {"text_config": SIZES | MROPE, "vision_config": VISION},
    "gemma": {"head_dim": 8},
    "gemma2": WINDOW | {"head_dim": 8, "attn_logit_softcapping": 0.5},
    "gemma3_text": WINDOW | {"head_dim": 8},
    "gemma4_text": WINDOW | GEMMA4 | {"head_dim": 8},
    "gpt2": {},
    "gpt_neox": {},
    "gpt_oss": WINDOW | {"head_dim": 8, "num_local_experts": 4},
    "deepseek_v3": LATENT | {"v_head_dim": 8, "num_key_value_heads": 4},
    "phi3": {},
    "phimoe": WINDOW,
    "olmo2": {},
    "granite": {},
    "cohere": {},
    "smollm3": {},
    "starcoder2": WINDOW,
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32},
    "falcon": {},
    "bloom": {},
    "mpt": {},
    "mamba": {},
    "mamba2": {"num_heads": 4, "head_dim": 16, "n_groups": 1, "state_size": 4, "chunk_size": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2} | NO_KERNELS,
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "granitemoehybrid": MAMBA | {"layer_types": ["mamba", "attention"], "num_local_experts": 4},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 64, "head_dim": 8},
    "nemotron_h": NEMOTRON | {"hybrid_override_pattern": "M*", "chunk_size": 8, "head_dim": 8},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_next": HYBRID | DELTA | EXPERTS | {"num_experts": 4},
    "qwen3_5_text": HYBRID | DELTA,
    "bert": {},
    "roberta": {},
    "modernbert": {"local_attention": 4, "cls_token_id": 1, "sep_token_id": 2},
}

HEADER = """\
Under transformers {version}:

| prepared | on exported rows | `model_type` |
|---|---|---|
"""


# These compute attention or its mask themselves. scripts/test-oldest meets the older versions.
REFUSED = ["bloom", "mpt"]
if not hasattr(transformers.models.falcon.modeling_falcon, "ALL_ATTENTION_FUNCTIONS"):
    REFUSED += ["falcon"]
if transformers.__version__.startswith("5.0."):
    REFUSED += ["bamba", "falcon_h1", "modernbert", "opt"]


def usable(*model_types):
    """Those that this version of transformers has, and that can be prepared under it."""
    known = transformers.CONFIG_MAPPING
    return [name for name in model_types if name in known and name not in REFUSED]


DELTA_NET = usable("qwen3_5_text", "qwen3_next")[0]


def config_of(model_type, **changes):
    extra = ARCHITECTURES[model_type] | changes
    sizes = {} if "text_config" in extra else SIZES
    return transformers.AutoConfig.for_model(model_type, **copy.deepcopy(sizes | extra))


def build(model_type, attention=None, **changes):
    config = config_of(model_type, **changes)
    torch.manual_seed(0)
    return auto_class(config).from_config(config, attn_implementation=attention)


def verdict(report):
    if report.passed:
        return "pass"
    if not report.figures:
        return "refused"
    return "**leaks**" if report.figures["leak"] > report.figures["leak_limit"] else "**differs**"


def verdicts(model_type, dataset):
    """The first two cells of the model's row."""
    default = packprep.check_model(build(model_type), dataset, max_tokens=TOKENS)

    def outcome(make):
        try:
            return verdict(packprep.check_model(make(), dataset, max_tokens=TOKENS))
        except (KeyError, ValueError):
            return "refused"

    prepared = outcome(lambda: packprep.prepare(build(model_type)))
    return f"| {prepared} | {verdict(default)} |"


def sample_dataset(folder):
    return stored(folder, random_rows(4, 64, seed=1), 64)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        dataset = sample_dataset(folder)
        names = defaultdict(list)
        for name in ARCHITECTURES:
            names[verdicts(name, dataset)].append(name)
    rows = "".join(f"{cells} {', '.join(names[cells])} |\n" for cells in names)
    table = HEADER.format(version=transformers.__version__) + rows
    rewrite_table(PAGE, "python -m tests.models.architectures", table)
