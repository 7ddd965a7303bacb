"""Brings tool definitions and tool calls into the form that chat templates expect.

{"name": "tide", "input_schema": {...}}
-> {"type": "function", "function": {"name": "tide", "parameters": {...}}}

{"name": "tide", "args": '{"port": "Hull"}'}
-> {"type": "function", "function": {"name": "tide", "arguments": {"port": "Hull"}}}
"""

from itertools import groupby
from operator import itemgetter
from typing import Any

from packprep.errors import RecordError
from packprep.pipeline.records import forms
from packprep.pipeline.records.example import Chat, Message
from packprep.pipeline.records.fields import UnreadKeys, decode_structure, describe_type, fold_key

_USUAL_KEYS = {"name", "description", "parameters"}


def read_tools(value: Any, columnar: bool) -> list[dict[str, Any]] | None:
    """The definitions in a list, or in a string that spells one. None if there are none."""
    if not value or (isinstance(value, str) and value.isspace()):
        return None
    tools = []
    for tool in listed_objects(value, "tools", columnar):
        if "function" in tool:
            tools.append(tool | {"function": _read_definition(tool["function"])})
        elif "name" in tool:
            function = dict(tool)
            if function.get("type") == "function":
                del function["type"]
            tools.append({"type": "function", "function": _read_definition(function)})
        else:
            tools += _unwrap_tools(tool)
    return tools or None


def _read_definition(function: Any) -> Any:
    if not isinstance(function, dict):
        return function
    # Every record repeats its tools, and most are in the right form already.
    if function.keys() <= _USUAL_KEYS and not isinstance(function.get("parameters"), str):
        return function
    definition = {}
    for key, value in function.items():
        name = fold_key(key)
        if name in forms.SCHEMA_KEYS and "parameters" not in function:
            key = "parameters"
            if isinstance(value, dict) and "json" in value:  # Bedrock wraps the schema once more.
                value = value["json"]
        if key == "parameters" and isinstance(value, str):
            value = decode_structure(value, "parameters")
        if name not in forms.CACHE_HINT_KEYS:
            definition[key] = value
    return definition


def _unwrap_tools(entry: dict[str, Any]) -> list[dict[str, Any]]:
    """Reads an entry without a name: a wrapper, a cache hint, or a tool such as web search."""
    wrappers = [key for key in entry if fold_key(key) in forms.TOOL_WRAPPER_KEYS]
    if not wrappers:
        is_hint = all(fold_key(key) in forms.CACHE_HINT_KEYS for key in entry)
        return [] if is_hint else [entry]
    tools = read_tools(_with_lowercase_types(entry[wrappers[0]]), columnar=False) or []
    rest = {key: value for key, value in entry.items() if key not in wrappers}
    return [*tools, rest] if rest else tools


def _with_lowercase_types(value: Any) -> Any:
    """Gemini writes {"type": "OBJECT"}, where JSON Schema has lower case."""
    if isinstance(value, list):
        return [_with_lowercase_types(item) for item in value]
    if not isinstance(value, dict):
        return value
    schema = {key: _with_lowercase_types(item) for key, item in value.items()}
    if isinstance(schema.get("type"), str):
        schema["type"] = schema["type"].lower()
    return schema


def take_call(keys: UnreadKeys, drop_nulls: bool = False) -> dict[str, Any]:
    """Takes a call's name, arguments and id.

    The arguments become an object, because a template would encode a JSON string a second time.
    """
    if isinstance(keys.get("function"), dict):
        keys.add(keys.pop("function"))
    name = keys.pop("name", None)
    if not isinstance(name, str):
        raise RecordError('a tool call has no name; write it as {"name": ..., "arguments": ...}')
    arguments = keys.take(forms.ARGUMENT_KEYS)
    if arguments is None:
        for key, value in keys.as_spelled().items():
            if type(value) is dict and value:
                raise RecordError(
                    f"the call to {name!r} has no arguments, but has {key!r}; rename that key"
                )
    if drop_nulls:
        arguments = without_nulls(arguments)
    while isinstance(arguments, str):
        arguments = decode_structure(arguments.strip() or "{}", "a tool call's arguments")
    if arguments is not None and not isinstance(arguments, dict):
        raise RecordError(
            f"the arguments of the call to {name!r} are {describe_type(arguments)}; "
            "write them as a JSON object"
        )
    call = {"type": "function", "function": {"name": name, "arguments": arguments or {}}}
    call_id = take_call_id(keys)
    return call if call_id is None else {"id": call_id, **call}


def take_call_id(keys: UnreadKeys) -> Any:
    """Takes the id of a call, or of the call that a result answers. SWE-agent puts it in a list."""
    call_id = keys.take(forms.CALL_ID_KEYS)
    return call_id[0] if type(call_id) is list and len(call_id) == 1 else call_id


def order_results(chat: Chat) -> None:
    """Puts the results that follow a turn in the order of its calls.

    Most templates write no ids, so the order is all that tells the model which result is which.
    """
    messages = chat.messages
    calls: list[dict[str, Any]] = []
    end = 0
    for role, grouped in groupby(messages.copy(), itemgetter("role")):
        run = list(grouped)
        start, end = end, end + len(run)
        if role == "tool" and len(calls) > 1:
            places = _places_of_results(calls, run)
            if places and places != sorted(places):
                order = sorted(range(start, end), key=dict(enumerate(places, start)).__getitem__)
                messages[start:end] = [messages[index] for index in order]
                chat.trainable[start:end] = [chat.trainable[index] for index in order]
            _check_results(calls, messages[start:end])
        calls = []
        for message in run:
            calls += message.get("tool_calls", ())


def _check_results(calls: list[dict[str, Any]], results: list[Message]) -> None:
    """After a call that has no result, the next result would seem to answer that call."""
    ids = [call.get("id") for call in calls]
    for call_id, result in zip(ids, results, strict=False):
        answered = result.get("tool_call_id")
        if answered not in (None, call_id) and ids.count(answered) == 1:
            raise RecordError(
                f"the result for {answered!r} would seem to answer the call {call_id!r}; "
                "give each call one result, or remove the call"
            )


def _places_of_results(calls: list[dict[str, Any]], results: list[Message]) -> list[int] | None:
    """The number of each result's call, if their ids tell that, or else their names."""
    for key, labels in (
        ("tool_call_id", [call.get("id") for call in calls]),
        ("name", [call["function"]["name"] for call in calls]),
    ):
        places = {str(label): place for place, label in enumerate(labels) if label is not None}
        answered = [str(result.get(key)) for result in results]
        if len(places) == len(calls) and places.keys() >= set(answered):
            return [places[label] for label in answered]
    return None


def are_calls_to(tools: list[dict[str, Any]], value: Any) -> bool:
    """Whether an answer is a list of calls to these tools, as in xLAM's data."""
    if not isinstance(value, list) or not value:
        return False
    names = [tool["function"].get("name") for tool in tools if type(tool.get("function")) is dict]
    return all(
        type(call) is dict and call.get("name") in names and call.keys() & forms.ARGUMENT_KEYS
        for call in value
    )


def listed_objects(value: Any, subject: str, columnar: bool) -> list[dict[str, Any]]:
    """The objects in a value that is one object or a list. Any of it may be written as a string."""
    if isinstance(value, str):
        value = decode_structure(value, subject) or []
    elif columnar:
        value = without_nulls(value)
    items = value if isinstance(value, list) else [value]
    items = [decode_structure(item, subject) if isinstance(item, str) else item for item in items]
    for item in items:
        if not isinstance(item, dict):
            raise RecordError(
                f"{subject} must be objects, but one is {describe_type(item)}; correct it"
            )
    return items


def without_nulls(value: Any) -> Any:
    """A copy without the null keys that a table's schema has added to the objects within it."""
    if isinstance(value, dict):
        # Most values are strings, and sparing them the call makes this much quicker.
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
