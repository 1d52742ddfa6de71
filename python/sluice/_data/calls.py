"""Reads tools and their calls, wrapped as OpenAI's or bare, as objects or as JSON in a text."""

import ast
import json
import re
from typing import Any, NamedTuple

from sluice._data.errors import RecordError, excerpt
from sluice._data.values import FLAG_KEYS, as_list, as_object, decoded, filled, is_absent, unread

Tool = dict[str, Any]

ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


class Call(NamedTuple):
    """A call of a tool."""

    name: str
    arguments: dict[str, Any]
    as_written: str | None = None  # the arguments, if they were given as text
    id: str | None = None


def read(value: object) -> tuple[Call, ...]:
    """None, one or a list of calls."""
    return () if is_absent(value) else tuple(_call(each, value) for each in _listed(value))


def read_lines(value: object) -> tuple[Call, ...]:
    """Likewise, or calls that are written in Python."""
    return (_in_python(value) if isinstance(value, str) else ()) or read(value)


def in_content(content: object) -> tuple[str, tuple[Call, ...]]:
    """The calls that are a message's content, and what it says before them, such as a thought."""
    preamble = ""
    if isinstance(content, str) and decoded(content) is None:
        thought, tag, content = content.rpartition("</think>")
        preamble = thought + tag + content[: len(content) - len(content.lstrip("\n"))]
        if tagged := TAGGED_CALL.findall(content):
            preamble += TAGGED_CALL.sub("", content).strip()
            content = tagged
    if not (calls := read(content)):
        raise _malformed(content)
    return preamble, calls


def read_tools(value: object) -> list[Tool]:
    """In OpenAI's wrapper, which templates expect."""
    found = decoded(value)
    tools = []
    for given in [found] if isinstance(found, dict) else as_list(value, "tools"):
        tool = filled(as_object(given, "tool"))
        if "name" in tool and tool.get("type", "function") == "function":
            tool.pop("type", None)
            tool = {"type": "function", "function": tool}
        if isinstance(function := tool.get("function"), dict):
            function = tool["function"] = filled(function)
            if "input_schema" in function and "parameters" not in function:  # Anthropic's
                function["parameters"] = function.pop("input_schema")
            if "parameters" in function:
                function["parameters"] = as_object(function["parameters"], "tool's parameters")
        tools.append(tool)
    return tools


def _listed(value: object) -> list[object]:
    found = decoded(value)
    return found if isinstance(found, list) else [found]


def _call(given: object, source: object) -> Call:
    call = decoded(given)
    function = decoded(call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(call, dict) or not isinstance(function, dict) or not function.get("name"):
        raise _malformed(source)
    fields = filled(call) | filled(function)
    keys = [key for key in ARGUMENT_KEYS if not is_absent(fields.get(key))]
    arguments = next((fields[key] for key in keys if fields[key] != {}), None)
    if arguments is None and (others := unread(fields, ("function", *FLAG_KEYS))):
        raise RecordError(
            f"has a call of {function['name']} with {excerpt(others[0])} and no arguments; "
            f"expected them in one of {', '.join(ARGUMENT_KEYS)}"
        )
    if isinstance(inner := decoded(arguments), str):  # encoded twice, as an export of logs does
        arguments = inner
    parsed = as_object(arguments, f"arguments for {function['name']}")
    as_written = arguments if isinstance(arguments, str) and parsed else None
    return Call(str(function["name"]), parsed, as_written, call.get("call_id") or call.get("id"))


def _in_python(text: str) -> tuple[Call, ...]:
    """Lines such as `add(a=1)`, as in OLMo's data. Empty if the text is anything else."""
    found = []
    try:
        for line in ast.parse(text.strip()).body:
            match line:
                case ast.Expr(ast.Call(func=name, args=[], keywords=keywords)):
                    arguments = {it.arg: _literal(it.value) for it in keywords if it.arg}
                    if len(arguments) < len(keywords):
                        return ()
                    found.append(Call(ast.unparse(name), arguments))
                case _:
                    return ()
    except (SyntaxError, ValueError, TypeError, RecursionError):
        return ()
    return tuple(found)


def _literal(node: ast.expr) -> object:
    """In Python's spelling or in JSON's."""
    if isinstance(node, ast.Name):
        return json.loads(node.id)
    return ast.literal_eval(node)


def _malformed(value: object) -> RecordError:
    return RecordError(
        f'has the function_call {excerpt(value)}; expected JSON with "name" and "arguments"'
    )
