"""Compiles a template so that its output also says where each turn starts and ends.

Between its strings the compiled template yields marks: a 1-tuple with the item at each pass of
the watched loop, LOOP_END after that loop, and OPEN and CLOSE around a generation block. Marks
are never part of a string, so no template can see them or be changed by them.
"""

from jinja2 import nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.ext import Extension
from jinja2.parser import Parser

LOOP_END, OPEN, CLOSE = range(3)
DICT_ATTRIBUTES = frozenset(dir(dict))


def _statement(action: str, number: int = 0, *value: nodes.Expr) -> nodes.ExprStmt:
    # Jinja allows no new node types, but only its `do` extension makes this one.
    return nodes.ExprStmt(nodes.Tuple([nodes.Const((action, number)), *value], "load"))


class GenerationTag(Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        # As in transformers, what is set inside the block stays inside it.
        marked = [_statement("mark", OPEN), *body, _statement("mark", CLOSE)]
        return nodes.Scope(marked).set_lineno(line)


def instrument(tree: nodes.Template) -> int:
    """Numbers the loops, makes them count their steps, and returns the loop count."""
    loops = list(tree.find_all(nodes.For))
    for number, loop in enumerate(loops):
        if isinstance(loop.target, nodes.Name):
            loop.body.insert(0, _statement("pass", number, nodes.Name(loop.target.name, "load")))
        loop.loop_number = number  # type: ignore[attr-defined]
        loop.body.insert(0, _statement("step"))
    for macro in list(tree.find_all(nodes.Macro)):
        macro.body.insert(0, _statement("step"))
    return len(loops)


class MarkingGenerator(CodeGenerator):
    """Adds the marks and limits, and reads keys of plain dicts without a call to the sandbox."""

    def visit_ExprStmt(self, node: nodes.ExprStmt, frame: Frame) -> None:
        head, *value = node.node.items  # type: ignore[attr-defined]
        action, number = head.value
        if action == "step":
            self.writeline("if next(environment.steps, True): environment.out_of_steps()")
        elif frame.buffer is not None:
            # Output that goes to a macro's result or a variable has no known place in the text.
            self.writeline("pass")
        elif action == "mark":
            self.writeline(f"yield {number}")
        else:
            self.writeline(f"if environment.watched == {number}: yield (")
            self.visit(value[0], frame)
            self.write(",)")

    def visit_For(self, node: nodes.For, frame: Frame) -> None:
        super().visit_For(node, frame)
        if frame.buffer is None:
            number = node.loop_number  # type: ignore[attr-defined]
            self.writeline(f"if environment.watched == {number}: yield {LOOP_END}")

    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:
        if node.attr in DICT_ATTRIBUTES:
            super().visit_Getattr(node, frame)
        else:
            self._read_key(node.node, node.attr, "getattr", frame)

    def visit_Getitem(self, node: nodes.Getitem, frame: Frame) -> None:
        if isinstance(node.arg, nodes.Const) and isinstance(node.arg.value, str):
            self._read_key(node.node, node.arg.value, "getitem", frame)
        else:
            super().visit_Getitem(node, frame)

    def _read_key(self, owner: nodes.Node, key: str, otherwise: str, frame: Frame) -> None:
        self.write(f"(owner[{key!r}] if type(owner := ")
        self.visit(owner, frame)
        self.write(f") is dict and {key!r} in owner else environment.{otherwise}(owner, {key!r}))")
