"""The trainers override methods that earlier versions lack, and would then resume wrongly."""

from importlib.metadata import PackageNotFoundError, version

_LEAST = {"trl": (1, 20), "transformers": (5, 27)}


def require_versions() -> None:
    for name, least in _LEAST.items():
        try:
            found = tuple(map(int, version(name).split(".")[:2]))
        except PackageNotFoundError:
            found = ()
        if found < least:
            raise ImportError(
                f"packprep.trl needs a newer {name}. Run: pip install '{name}>={least[0]}."
                f"{least[1]}'. To keep an older one, give TRL's own SFTTrainer to_hf_dataset()."
            )
