"""Turns a record of any conversational format into a chat."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from typing import Any

from sluice._data import calls, kto, messages
from sluice._data.errors import RecordError, UnusableRecordError, excerpt
from sluice._data.messages import Message, said_by
from sluice._data.values import Values, as_list, as_object, as_text, decoded, filled, is_absent

INSTRUCTING = ("system", "developer")


@dataclasses.dataclass(frozen=True)
class Chat:
    """A conversation, and what a chat template takes beside it."""

    messages: Sequence[Message]
    tools: Sequence[calls.Tool] = ()
    variables: dict[str, Any] = dataclasses.field(default_factory=dict)
    doubt: kto.Doubt | None = None
    may_be_rendered: bool = False  # its prompt was given as a text, and not as messages
    images: Sequence[object] = ()  # of its column, until they have been placed in the messages

    def having(self, messages: Sequence[Message]) -> "Chat":
        """With other messages."""
        return dataclasses.replace(self, messages=messages)

    def turns(self) -> list[int]:
        """The positions of the assistant's messages, but for a greeting before the user speaks."""
        roles = [message.role for message in self.messages]
        first = roles.index("user") if "user" in roles else 0
        return [at for at, role in enumerate(roles) if at > first and role == "assistant"]

    def answers(self) -> list[int]:
        """Those of them that are trained."""
        said = self.messages
        return [at for at in self.turns() if said[at].is_trained and not said[at].is_empty]


def from_record(format_name: str, values: Values) -> Chat:
    """The conversation in a record."""
    return _completed(READERS[format_name](values), values)


def pair_from_record(format_name: str, values: Values) -> list[Chat]:
    """A preference pair's chosen conversation, and its rejected one."""
    if format_name == "preference":
        sides = [_side(values, "chosen", "rejected"), _side(values, "rejected", "chosen")]
    else:
        sides = _sides_of_swift(format_name, values)
    return [_completed(side, values) for side in sides]


def verdicts_from_record(format_name: str, values: Values) -> list[tuple[Chat, bool]]:
    """The conversation in a record, or the two of a pair, and whether each one's answer is good."""
    if format_name == "preference":
        return list(zip(pair_from_record(format_name, values), (True, False), strict=True))
    said = READERS[format_name](values)
    asked = max((at + 1 for at, it in enumerate(said) if it.role == "user"), default=0)
    conversation = _completed(_as_context(said[:asked]) + said[asked:], values)
    return [(dataclasses.replace(conversation, doubt=None), kto.verdict(values))]


def as_given(values: Values, prompt: Chat) -> object:
    """A prompt for a reward function: the record's own text or messages, or else plain messages."""
    given = values.get("prompt")
    if _is_chat(own := decoded(given)):
        return own if isinstance(own, list) else [own]
    if given is not None:
        return as_text(given, "prompt")
    return [{"role": message.role, "content": message.content} for message in prompt.messages]


def prompt_from_record(format_name: str, values: Values) -> tuple[Chat, str]:
    """A conversation that awaits an answer, and the answer that the record gives, if any."""
    if format_name == "completion":
        prompt = _history(values) + _turns(values, "prompt", "user")
        if _ends_in_prefill(prompt):
            prompt[-1] = messages.continued(prompt[-1], Message("assistant", ""))
        given = values.get("completion")
        if isinstance(given, bool | list | dict) and not _is_chat(given):
            return _completed(prompt, values), json.dumps(given, default=str)
        answers = _turns(values, "completion", "assistant")
    else:
        prompt = READERS[format_name](values)
        answers = [prompt.pop()] if prompt and prompt[-1].role == "assistant" else []
    return _completed(prompt, values), answers[-1].text if answers else ""


def from_caption(values: Values) -> Chat:
    """A text that answers its images."""
    caption = as_text(values["text"], "text")
    return _completed([Message("user", ""), Message("assistant", caption)], values)


def _completed(conversation: list[Message], values: Values) -> Chat:
    """With the record's other columns."""
    if not conversation:
        raise UnusableRecordError("has no messages")
    asking = [message for message in conversation if message.role == "user"]
    images = media_in(values.get("images"))
    if asking and not images and all(it.is_empty and not it.media for it in asking):
        raise UnusableRecordError("has an empty prompt")
    system = as_text(values.get("system"), "system")
    if system.strip() and conversation[0].role not in INSTRUCTING:
        conversation.insert(0, Message("system", system))
    elif system.strip() not in conversation[0].text:
        text = f"{system}\n\n{conversation[0].text}".rstrip()
        conversation[0] = dataclasses.replace(conversation[0], text=text)
    prompt = values.get("prompt", values.get("instruction"))
    tools = calls.read_tools(values.get("tools"))
    for message in conversation:
        tools += [tool for tool in message.tools if tool not in tools]
    return Chat(
        conversation,
        tools,
        filled(as_object(values.get("chat_template_kwargs"), "chat_template_kwargs")),
        doubt=kto.doubt(values, conversation[-1].text),
        may_be_rendered=isinstance(prompt, str),
        images=images,
    )


def media_in(value: object) -> list[object]:
    """One, or a list of them, which a table's cell holds as JSON."""
    listed = decoded(value)
    return [it for it in (listed if isinstance(listed, list) else [value]) if not is_absent(it)]


def _messages(values: Values, role: str) -> list[Message]:
    return messages.read(as_list(values.get(role), role))


def _is_chat(value: object) -> bool:
    """Whether it is a message, or a list of them."""
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and bool(first.keys() & {"role", "from"})


def _turns(values: Values, role: str, speaker: str) -> list[Message]:
    """A value that is a text by `speaker`, a message, or a list of messages."""
    value = values.get(role)
    is_cell = isinstance(value, str) and value.startswith("[") and _is_chat(decoded(value))
    if isinstance(value, list) or is_cell:
        return _messages(values, role)
    if isinstance(value, dict):
        return messages.read([value])
    text = as_text(value, role)
    return [said_by(speaker, text)] if text.strip() else []


def _instruction(values: Values) -> list[Message]:
    parts = [as_text(values.get(role), role) for role in ("instruction", "input")]
    text = "\n\n".join(part for part in parts if part.strip())
    return [Message("user", text)] if text else []


def _history(values: Values) -> list[Message]:
    """Earlier exchanges, as pairs of texts or as messages."""
    items = as_list(values.get("history"), "history")
    if _is_chat(items):
        return messages.read(items)
    history: list[Message] = []
    for pair in items:
        if not isinstance(pair, list) or len(pair) != 2:
            raise RecordError(f"has {excerpt(pair)} in its history; expected [prompt, answer]")
        history += map(said_by, ("user", "assistant"), [as_text(it, "history") for it in pair])
    return history


def _as_context(conversation: list[Message]) -> list[Message]:
    return [dataclasses.replace(message, is_trained=False) for message in conversation]


def _exchange(prompt: list[Message], answer: list[Message]) -> list[Message]:
    """Only the answer is trained, even if the assistant speaks in the prompt too."""
    if not prompt or not answer:
        raise UnusableRecordError(f"has an empty {'answer' if prompt else 'prompt'}")
    return _as_context(prompt) + answer


def _ends_in_prefill(prompt: list[Message]) -> bool:
    return len(prompt) > 1 and prompt[-1].role == "assistant" and not prompt[-1].calls


def _continuation(prompt: list[Message], answer: list[Message]) -> list[Message]:
    """An exchange, whose answer goes on with the prompt's last message if it is the assistant's."""
    goes_on = answer and answer[0].role == "assistant" and not answer[0].is_empty
    if goes_on and _ends_in_prefill(prompt):
        return _exchange(prompt[:-1], [messages.continued(prompt[-1], answer[0]), *answer[1:]])
    return _exchange(prompt, answer)


def _alpaca(values: Values) -> list[Message]:
    return _history(values) + _exchange(_instruction(values), _turns(values, "output", "assistant"))


def _completion(values: Values) -> list[Message]:
    prompt, answer = _turns(values, "prompt", "user"), _turns(values, "completion", "assistant")
    return _history(values) + _continuation(prompt, answer)


def _is_whole(side: list[Message]) -> bool:
    """Whether it is a conversation, and not only an answer."""
    return bool(side) and side[0].role in (*INSTRUCTING, "user")


def _diverging(side: list[Message], other: list[Message]) -> list[Message]:
    """A whole conversation, whose prompt is what it has in common with the other."""
    common = min(len(side), len(other) or len(side)) - 1
    one, two = _as_context(side), _as_context(other)
    split = next((at for at in range(common) if other and one[at] != two[at]), common)
    return _exchange(side[:split], side[split:])


def _after(context: list[Message], side: list[Message]) -> list[Message]:
    """A whole conversation, after as much of the context as it does not repeat."""
    given, own = ([(it.role, it.text.strip()) for it in each] for each in (context, side))
    if any(own[at : at + len(given)] == given for at in range(len(own))):
        return side
    new = next(at for at in range(len(given) + 1) if given[at:] == own[: len(given) - at])
    return _as_context(context[:new]) + side


def _sides_of_swift(format_name: str, values: Values) -> list[list[Message]]:
    """A whole chat, and either another last answer for it or another whole chat."""
    whole = READERS[format_name](values)
    rejected = _turns(values, "rejected_response", "assistant")
    if _is_whole(rejected):
        return [_diverging(whole, rejected), _diverging(rejected, whole)]
    *prompt, chosen = whole or [Message("assistant", "")]
    sides = [_exchange(prompt, [chosen]), _exchange(prompt, rejected)]
    if chosen.prefill:
        sides[1] = _as_context(_history(values))
        sides[1] += _continuation(_turns(values, "prompt", "user"), rejected)
    return sides


def _side(values: Values, role: str, other_role: str) -> list[Message]:
    answer = _turns(values, role, "assistant")
    if _is_whole(answer):
        side = _diverging(answer, _turns(values, other_role, "assistant"))
        # A prompt that is a text is a copy of the question, for people to read.
        if _is_chat(decoded(values.get("prompt"))):
            side = _after(_turns(values, "prompt", "user"), side)
        return _after(_history(values), side)
    prompt = _turns(values, "prompt", "user") or _instruction(values)
    prompt = prompt or _messages(values, "conversations")
    if not prompt and not values.keys() & {"prompt", "instruction", "conversations"}:
        raise RecordError(
            "has answers but no prompt. Give it a column prompt, or chats as lists of messages"
        )
    return _as_context(_history(values)) + _continuation(prompt, answer)


READERS: dict[str, Callable[[Values], list[Message]]] = {
    "messages": lambda values: _messages(values, "messages"),
    "sharegpt": lambda values: _messages(values, "conversations"),
    "alpaca": _alpaca,
    "completion": _completion,
    "preference": lambda values: _side(values, "chosen", "rejected"),
}
