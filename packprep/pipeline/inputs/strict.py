"""What happens when the input would be read in a way that its user probably does not mean."""

from collections.abc import Callable

from packprep.errors import PackprepError
from packprep.pipeline.options import Options


def stop_or_warn(options: Options, warn: Callable[[str], None], text: str) -> None:
    """`text` names the cause and the choices."""
    if options.strict:
        raise PackprepError(f"{text} To go on regardless, pass --no-strict.")
    warn(text)
