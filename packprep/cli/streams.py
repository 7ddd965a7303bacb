"""Standard output and error may be closed or full. Losing results is a failure; progress, not."""

import io
import os
import sys
from typing import Any


class OutputFailed(Exception):
    """No OSError, which a command would blame on one of its files."""


class _Stream(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            # Python writes what is left once more on exit, and would complain.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.fileno())
            if self.fileno() == 1:
                raise OutputFailed(
                    f"standard output: {error.strerror}. Send it somewhere else."
                ) from error
            return len(data)


def guard_streams() -> None:
    # The next file to be opened would take a closed stream's number, and get its text.
    while (null := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(null, True)
    os.close(null)
    sys.stdout, sys.stderr = _text(1, sys.stdout), _text(2, sys.stderr)


def _text(number: int, old: Any) -> io.TextIOWrapper:
    binary = io.BufferedWriter(_Stream(number, "w", closefd=False))
    encoding = old.encoding if old else "utf-8"
    return io.TextIOWrapper(binary, encoding, "backslashreplace", line_buffering=True)
