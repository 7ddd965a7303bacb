"""Tool definitions and calls, in the form that chat templates expect."""

from typing import Any

from packprep.errors import RecordError
from packprep.pipeline.shapes import forms
from packprep.pipeline.shapes.fields import describe
from packprep.pipeline.shapes.forms import plain
from packprep.pipeline.shapes.keys import Keys, Reading
from packprep.pipeline.shapes.structured import decode


def read_tools(value: Any, columnar: bool) -> list[dict[str, Any]] | None:
    """Definitions from a list or a JSON string, each as {"type": "function", "function": ...}."""
    if not value or (isinstance(value, str) and value.isspace()):
        return None
    tools = []
    for tool in _objects(value, "tools", columnar):
        if "function" in tool:
            tools.append(tool | {"function": _definition(tool["function"])})
        elif "name" in tool:
            bare = {k: v for k, v in tool.items() if (k, v) != ("type", "function")}
            tools.append({"type": "function", "function": _definition(bare)})
        elif wrapped := [v for k, v in tool.items() if plain(k) in forms.TOOL_WRAPPERS]:
            rest = {k: v for k, v in tool.items() if plain(k) not in forms.TOOL_WRAPPERS}
            tools += [*(read_tools(_lower_types(wrapped[0]), False) or ()), *filter(None, [rest])]
        elif not all(plain(key) in forms.CACHE_HINTS for key in tool):
            tools.append(tool)
    return tools or None


def _definition(function: Any) -> Any:
    if not isinstance(function, dict):
        return function
    own = {}
    for key, value in function.items():
        name = plain(key)
        if name in forms.SCHEMAS and "parameters" not in function:
            # Bedrock wraps the schema once more.
            key = "parameters"
            value = value["json"] if isinstance(value, dict) and "json" in value else value
        if key == "parameters" and isinstance(value, str):
            value = decode(value, "parameters")
        if name not in forms.CACHE_HINTS:
            own[key] = value
    return own


def _lower_types(value: Any) -> Any:
    """Gemini writes {"type": "OBJECT"}."""
    if isinstance(value, dict):
        return {
            key: item.lower() if key == "type" and isinstance(item, str) else _lower_types(item)
            for key, item in value.items()
        }
    return list(map(_lower_types, value)) if isinstance(value, list) else value


def read_calls(value: Any, reading: Reading, path: str) -> list[dict[str, Any]]:
    calls = []
    for call in _objects(value, "tool calls", reading.columnar):
        if _is_usual(call):
            calls.append({"id": call["id"]} if "id" in call else {})
            function = {key: call["function"][key] for key in ("name", "arguments")}
            calls[-1] |= {"type": "function", "function": function}
            continue
        keys = Keys(call, path)
        keys.take(("type",))
        calls.append(read_call(keys, reading, cleaned=True))
        keys.leave_to(reading.unread)
    return calls


def _is_usual(call: dict[str, Any]) -> bool:
    """It is as `read_call` would make it, but for the order of its keys."""
    function = call.get("function")
    return (
        type(function) is dict
        and len(function) == 2
        and type(function.get("name")) is str
        and type(function.get("arguments")) is dict
        and call.keys() <= {"id", "type", "function"}
        and type(call.get("id", "")) is str
    )


def read_call(keys: Keys, reading: Reading, cleaned: bool = False) -> dict[str, Any]:
    """Its arguments are an object: templates would encode a JSON string a second time."""
    if isinstance(keys.peek("function"), dict):
        keys.add(keys.take(("function",)))
    name, arguments = keys.take(("name",)), keys.take(forms.ARGUMENTS)
    if not isinstance(name, str):
        raise RecordError('a tool call has no name; write it as {"name": ..., "arguments": ...}')
    if arguments is None and (
        others := [k for k, v in keys.rest().items() if type(v) is dict and v]
    ):
        raise RecordError(
            f"the call to {name!r} has no arguments, but has {others[0]!r}; rename that key"
        )
    if reading.columnar and not cleaned:
        arguments = without_nulls(arguments)
    while isinstance(arguments, str):
        arguments = decode(arguments.strip() or "{}", "a tool call's arguments")
    if not isinstance(arguments, dict | None):
        raise RecordError(
            f"the arguments of the call to {name!r} are {describe(arguments)}; "
            "write them as a JSON object"
        )
    whole = {} if (call_id := keys.take(forms.CALL_ID)) is None else {"id": call_id}
    return whole | {"type": "function", "function": {"name": name, "arguments": arguments or {}}}


def _objects(value: Any, what: str, columnar: bool) -> list[dict[str, Any]]:
    if isinstance(value, str):
        value = decode(value, what) or []
    elif columnar:
        value = without_nulls(value)
    items = value if isinstance(value, list) else [value]
    items = [decode(item, what) if isinstance(item, str) else item for item in items]
    for item in items:
        if not isinstance(item, dict):
            raise RecordError(f"{what} must be objects, but one is {describe(item)}; correct it")
    return items


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            key: item if type(item) is str else without_nulls(item)
            for key, item in value.items()
            if item is not None
        }
    if isinstance(value, list):
        # Arrow gives a map as a list of (key, value) tuples.
        if value and isinstance(value[0], tuple):
            return without_nulls(dict(value))
        return [without_nulls(item) for item in value]
    return value
