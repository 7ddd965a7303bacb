"""TRL's trainers, with each step packed. Change the import, and nothing else.

    from packprep.trl import DPOConfig, DPOTrainer

They take the datasets that TRL's take, and then give TRL's run. They also take built datasets.

    base.py        packs the batches of a step, and runs TRL's loss on their scores. Start here.
    padded.py      what TRL's padded batches hold, and which of them can be packed
    scores.py      lays out the scores of packed passes as TRL's batches have them
    built.py       makes steps of a built dataset, by samples or by rows
    loaders.py     gives Trainer the batches of such a dataset
    reference.py   the reference model's scores, for DPO and KTO
    trainers.py    the four trainers. Another one goes there too.
"""

from importlib import metadata

_LEAST_VERSIONS = {"trl": (1, 21), "transformers": (5, 19)}


def _require_versions() -> None:
    install = "Run: pip install 'packprep[trl]'."
    for name, (major, minor) in _LEAST_VERSIONS.items():
        try:
            found = tuple(map(int, metadata.version(name).split(".")[:2]))
        except metadata.PackageNotFoundError:
            raise ImportError(f"packprep.trl needs {name}. {install}") from None
        if found < (major, minor):
            raise ImportError(
                f"packprep.trl needs a newer {name}, {major}.{minor} or later. {install} "
                "To keep an older one, give TRL's own SFTTrainer the rows of `packprep export`."
            )


_require_versions()

# A script usually imports a trainer and its config in one line. These are TRL's own.
from trl import DPOConfig, KTOConfig, RewardConfig, SFTConfig  # noqa: E402

from packprep.trl.trainers import DPOTrainer, KTOTrainer, RewardTrainer, SFTTrainer  # noqa: E402

__all__ = [
    "DPOConfig",
    "DPOTrainer",
    "KTOConfig",
    "KTOTrainer",
    "RewardConfig",
    "RewardTrainer",
    "SFTConfig",
    "SFTTrainer",
]
