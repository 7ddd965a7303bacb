"""Files of the Hugging Face Hub. One counts as absent only if the Hub has said that it is."""

from pathlib import Path

from packprep.storage.faults import StorageError


class NotCached(StorageError):
    """HF_HUB_OFFLINE is set, and the cache cannot say whether the file exists."""


def download(repository: str, file: str, revision: str | None, kind: str = "model") -> Path | None:
    """The file in the Hugging Face cache, or None if the repository does not have it."""
    import huggingface_hub as hub
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        return Path(hub.hf_hub_download(repository, file, repo_type=kind, revision=revision))
    except Exception as error:  # The HTTP clients' errors have no common type.
        # With no answer, the cache may remember an earlier one. Its mark for that is no string.
        if isinstance(error, LocalEntryNotFoundError):
            known = hub.try_to_load_from_cache(repository, file, revision=revision, repo_type=kind)
            if known is not None and not isinstance(known, str):
                return None
        if fault := _explain(error, file, revision):
            raise fault from error
        return None


def _explain(error: Exception, file: str, revision: str | None) -> StorageError | None:
    from huggingface_hub import constants, errors

    status = _status(error) or _status(error.__cause__)
    if isinstance(error, errors.RevisionNotFoundError):
        return StorageError(f"the repository has no revision {revision!r}. Check what follows @.")
    if isinstance(error, errors.HFValidationError):
        return StorageError("that is no name of a repository on the Hub. Check the name.")
    if status in (401, 403) or isinstance(error, errors.RepositoryNotFoundError):
        return StorageError(
            f"the Hub answered {status} for {file}. Check the name. "
            "A gated model needs `hf auth login`, and so does a private repository."
        )
    if status == 404:
        return None
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
        return StorageError(
            f"{file} cannot be stored in the Hugging Face cache, {constants.HF_HUB_CACHE} "
            f"({error.strerror}). Set HF_HUB_CACHE to a folder that you can write."
        )
    if isinstance(error.__cause__, errors.OfflineModeIsEnabled):
        return NotCached(
            f"HF_HUB_OFFLINE is set, and the cache lacks {file}. Run once with it unset."
        )
    cause = f"answered {status}" if status else "cannot be reached"
    return StorageError(
        f"the Hub {cause} for {file}. Check the connection, and run the same command again."
    )


def _status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)
