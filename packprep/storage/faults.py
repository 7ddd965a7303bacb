"""What a failed request to a store means. Each store's client has its own types of error."""

import errno
from enum import Enum

from packprep.errors import PackprepError

_REFUSALS = (PermissionError, IsADirectoryError, NotADirectoryError)


class StorageError(PackprepError):
    """The store refused, or kept failing. That is no fault of the data."""


class Fault(Enum):
    ABSENT = "has no such file"
    REFUSED = "refused access"
    # The only one that is worth another try
    FAILING = "keeps failing"


def diagnose(error: BaseException, web: bool) -> tuple[Fault, str]:
    """The fault, and a name for it. The client's own message may quote a signed request."""
    if web and isinstance(error, FileNotFoundError):
        error = error.__cause__ or error  # fsspec calls any failed look-up over HTTP that.
    if isinstance(status := getattr(error, "status", None), int) and status >= 400:
        refused = status < 500 and status not in (408, 429)
        fault = Fault.REFUSED if refused else Fault.FAILING
        return Fault.ABSENT if status in (404, 410) else fault, f"HTTP {status}"
    name = type(error).__name__
    if isinstance(error, FileNotFoundError):
        return Fault.ABSENT, name
    if isinstance(error, _REFUSALS) or "Credentials" in name:
        return Fault.REFUSED, name
    return Fault.FAILING, name


def is_full_disk(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
