"""Writes docs/reference.md's commands and Python names: python -m tests.reference_tables"""

import inspect
import re

import packprep
from packprep.cli.main import COMMANDS, command_parser
from tests.pages import rewrite_table
from tests.support import ROOT

PAGE = ROOT / "docs/reference.md"
# These have a section each, with their whole docstring. The rest have a line in one table.
CLASSES = ("PackedArrowDataset", "PackedLoader", "PackedBatch", "PackedPart")
FOR_FRAMEWORKS = ("sampler", "batch_sampler")


def describe_command(command):
    parser = command_parser(command)
    listed = [action for group in parser._action_groups for action in group._group_actions]
    actions = [action for action in listed if action.dest != "help"]
    operands = [action.metavar for action in actions if not action.option_strings]
    rows = [flag_row(action) for action in actions if action.option_strings]
    text = f"### {command}\n\n`packprep {' '.join([command, *operands])}`: {parser.description}"
    if command == "plan":
        build_flags = command_parser("build")._actions
        build_rows = {flag_row(action) for action in build_flags if action.option_strings}
        rows = [row for row in rows if row not in build_rows]
        text += " It takes the flags of `build` that decide the rows, and these."
    return text + table(["flag", "meaning"], rows)


def flag_row(action):
    value = action.metavar if action.nargs != 0 else None
    if action.choices and not value:
        value = "|".join(action.choices)
    flag = " ".join(filter(None, [", ".join(action.option_strings), value]))
    meaning = re.sub(r"--[\w-]+|<\S+>", r"`\g<0>`", action.help.replace("%%", "%"))
    return f"`{flag}`".replace("|", r"\|"), meaning


def describe_functions():
    rows = []
    for name in packprep.__all__:
        if name not in CLASSES:
            public = getattr(packprep, name)
            rows.append((f"`{call(name, public)}`", summary(public)))
    return "### Functions" + table(["name", "does"], sorted(rows, key=lambda row: row[0].lower()))


def describe_class(name):
    cls = getattr(packprep, name)
    heading = f"### {name}\n\n"
    if not hasattr(cls, "__dataclass_fields__"):
        heading += f"`{call(name, cls)}`\n\n"
    rows = []
    for member, value in inspect.getmembers(cls):
        if not member.startswith("_") and member not in FOR_FRAMEWORKS and is_documented(value):
            rows.append((f"`{call(member, value)}`", summary(value)))
    return f"{heading}```text\n{inspect.getdoc(cls)}\n```" + table(["member", "does"], rows)


def is_documented(member):
    return (inspect.isfunction(member) or isinstance(member, property)) and member.__doc__


def call(name, public):
    """The name with its arguments, without their annotations."""
    if name == "build":
        return "build(inputs, output, **flags)"
    if not callable(public) or name == "PackprepError":
        return name
    parameters = inspect.signature(public).parameters.values()
    shown = [p for p in parameters if p.name != "self" and not p.name.startswith("_")]
    bare = [parameter.replace(annotation=parameter.empty) for parameter in shown]
    return f"{name}{inspect.Signature(bare)}"


def summary(public):
    return inspect.getdoc(public).split("\n\n")[0].replace("\n", " ")


def table(header, rows):
    lines = [f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows]]
    return "\n\n" + "\n".join(lines) if rows else ""


def generated_parts():
    """Returns the text between each pair of the page's markers."""
    commands = map(describe_command, COMMANDS)
    python = [describe_functions(), *map(describe_class, CLASSES)]
    return {
        "python -m tests.reference_tables, from --help": "\n\n".join(commands),
        "python -m tests.reference_tables, from docstrings": "\n\n".join(python),
    }


if __name__ == "__main__":
    for marker, text in generated_parts().items():
        rewrite_table(PAGE, marker, text + "\n")
