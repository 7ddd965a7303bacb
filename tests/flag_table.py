"""Writes docs/reference.md's table of a build's flags: python -m tests.flag_table"""

import re

from packprep.pipeline.options import GROUPS, OPTIONS, flag
from tests.pages import rewrite_table
from tests.support import ROOT


def table_of_flags():
    lines = ["| flag | value | default | meaning |", "|---|---|---|---|"]
    for option in sorted(OPTIONS.values(), key=lambda option: GROUPS.index(option.group)):
        values = ", ".join(f"`{value}`" for value in option.choices if value)
        default = {None: "", (): ""}.get(option.default, f"`{option.default}`")
        meaning = re.sub(r"--[\w-]+", r"`\g<0>`", option.help) + "; repeatable" * (
            option.default == ()
        )
        flags = f"`{flag(option.keyword)}`"
        if option.default is True:
            flags += f", `{flag('no_' + option.keyword)}`"
        lines.append(f"| {flags} | {values} | {values and default} | {meaning} |")
    return "\n".join(lines)


if __name__ == "__main__":
    rewrite_table(ROOT / "docs/reference.md", "python -m tests.flag_table", table_of_flags() + "\n")
