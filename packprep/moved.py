"""Names that a release had in other modules. Pickles hold the old paths, and must still load."""

import sys
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

# The module that is gone: (its names, their module now)
_MOVED = {
    "formats.storage": (["Url"], "storage.paths"),
    "loader.attention": (["varlen_attention", "attention_backend"], "attention.varlen"),
    "loader.cache": (["ShardCache"], "formats.cache"),
    "loader.check": (["CheckReport", "check_model"], "check.model"),
    "loader.parallel_attention": (["context_parallel_attention"], "parallel.attention"),
    "loader.part": (["PackedPart"], "loader.batch"),
    "loader.transformers_inputs": (["collate_for_transformers"], "trainers.transformers"),
    "loader.trl_view": (["_read"], "adapters.hf_dataset"),
}


def keep_old_paths() -> None:
    """Puts a stand-in at each old path. It imports nothing until one of its names is asked for."""
    for old, (names, new) in _MOVED.items():
        module = sys.modules[f"packprep.{old}"] = ModuleType(f"packprep.{old}")
        vars(module)["__getattr__"] = partial(_forward, names, new)


def _forward(names: list[str], new: str, name: str) -> Any:
    if name not in names:
        raise AttributeError(name)
    return getattr(import_module(f"packprep.{new}"), name)
