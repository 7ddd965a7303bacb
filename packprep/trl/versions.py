"""The trainers override methods that earlier versions lack, and would then resume wrongly."""

from importlib.metadata import PackageNotFoundError, version

_LEAST = {"trl": (1, 20), "transformers": (5, 27)}
# The extra also has an upper limit for trl.
_INSTALL = "Run: pip install 'packprep[trl]'."


def require_versions() -> None:
    for name, least in _LEAST.items():
        try:
            found = tuple(map(int, version(name).split(".")[:2]))
        except PackageNotFoundError:
            raise ImportError(f"packprep.trl needs {name}. {_INSTALL}") from None
        if found < least:
            raise ImportError(
                f"packprep.trl needs a newer {name}, {least[0]}.{least[1]} or later. {_INSTALL} "
                "To keep an older one, give TRL's own SFTTrainer the rows of `packprep export`."
            )
