"""Errors that a user can mend. The command line prints them without a traceback."""


class PackprepError(Exception):
    """A mistake that you can mend. The message names the place, the cause and the fix."""


class UsageError(PackprepError, ValueError):
    """An option or argument that cannot work, whatever the data."""


class RecordError(PackprepError):
    """One record is unusable. The message has the cause and fix; the pipeline adds the place."""


class FatalRecord(PackprepError):
    """A record that cannot be skipped. The arguments are its place in a batch and the cause."""
