"""Tool definitions and calls, in the form that chat templates expect."""

from typing import Any

import msgspec

from packprep.errors import RecordError
from packprep.pipeline.shapes.fields import describe


def decode_json(text: str, what: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError) as error:
        raise RecordError(
            f"{what} must be valid JSON, but {text[:60]!r} is not ({error}); correct the record"
        ) from None


def read_tools(value: Any, columnar: bool) -> list[dict[str, Any]] | None:
    """Definitions from a list or a JSON string, each as {"type": "function", "function": ...}."""
    if not value or (isinstance(value, str) and value.isspace()):
        return None
    tools = []
    for tool in _objects(value, "tools", columnar):
        function = tool.get("function", tool)
        if isinstance(function, dict) and isinstance(function.get("parameters"), str):
            function = function | {"parameters": decode_json(function["parameters"], "parameters")}
        if "function" in tool:
            tools.append(tool | {"function": function})
        elif "name" in tool:
            bare = {k: v for k, v in function.items() if (k, v) != ("type", "function")}
            tools.append({"type": "function", "function": bare})
        else:
            tools.append(tool)
    return tools or None


def read_calls(value: Any, columnar: bool) -> list[dict[str, Any]]:
    """Calls whose arguments are objects: templates encode a JSON string a second time."""
    calls = []
    for call in _objects(value, "tool calls", columnar):
        function = call.get("function") or call
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise RecordError(
                'a tool call has no name; write it as {"name": ..., "arguments": ...}'
            )
        keys = ("arguments", "parameters", "input")
        arguments: Any = next((function[key] for key in keys if function.get(key) is not None), {})
        while isinstance(arguments, str):
            arguments = decode_json(arguments.strip() or "{}", "a tool call's arguments")
        if not isinstance(arguments, dict):
            raise RecordError(
                f"the arguments of the call to {function['name']!r} are {describe(arguments)}; "
                "write them as a JSON object"
            )
        whole = {} if call.get("id") is None else {"id": call["id"]}
        whole["type"] = "function"
        whole["function"] = {"name": function["name"], "arguments": arguments}
        calls.append(whole)
    return calls


def _objects(value: Any, what: str, columnar: bool) -> list[dict[str, Any]]:
    if isinstance(value, str):
        value = decode_json(value, what) or []
    elif columnar:
        value = _without_nulls(value)
    items = value if isinstance(value, list) else [value]
    items = [decode_json(item, what) if isinstance(item, str) else item for item in items]
    for item in items:
        if not isinstance(item, dict):
            raise RecordError(f"{what} must be objects, but one is {describe(item)}; correct it")
    return items


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            key: item if type(item) is str else _without_nulls(item)
            for key, item in value.items()
            if item is not None
        }
    if isinstance(value, list):
        # Arrow gives a map as a list of (key, value) tuples.
        if value and isinstance(value[0], tuple):
            return _without_nulls(dict(value))
        return [_without_nulls(item) for item in value]
    return value
