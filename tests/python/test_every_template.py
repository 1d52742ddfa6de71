"""The one rule for chats, as a property over all of trl's templates, with transformers as oracle.

Each trained turn is trained whole and once, after the ids of apply_chat_template for the messages
before it. A chat may be refused only for what its template cannot render, and then the setting that
the error names lets it train.
"""

import itertools
import json
import random
import re

import pytest
from chatting import TEMPLATES, Model, encode, records_of, template, trained_spans

from sluice._data.errors import RecordError

NAMES = sorted(path.stem for path in TEMPLATES.glob("*.jinja"))
DATE = "{%- macro strftime_now(format) %}1 May{% endmacro %}\n"  # the same across midnight
WORD = re.compile(r"w\d{4}x")  # each piece of a chat holds one of its own


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("model"), map(template, NAMES))


def random_chat(draw, *, thinks, calls, exchanges):
    """In transformers' own spelling. The tools are None for a chat that calls none."""
    numbers = itertools.count()

    def word():
        return f"w{next(numbers):04}x"

    def text():
        return draw.choice(["{}", "Say <b>{}</b>", '{} "é"\n\n水', "assistant {}."]).format(word())

    def answer(**fields):
        thought = {"reasoning_content": text()} if thinks and draw.random() < 0.8 else {}
        return {"role": "assistant", **thought, **fields}

    schema = {"type": "object", "properties": {"a": {"type": "string", "description": "Any"}}}
    tool = {"name": word(), "description": "Looks it up", "parameters": schema}
    messages = [{"role": "system", "content": text()}] * draw.randrange(2)
    for exchange in range(exchanges):
        messages.append({"role": "user", "content": text()})
        if calls and (exchange == 0 or draw.random() < 0.5):
            function = {"name": tool["name"], "arguments": {"a": word()}}
            call = {"id": f"call{exchange:05}", "type": "function", "function": function}
            beside = text() if draw.random() < 0.3 else ""
            messages.append(answer(content=beside, tool_calls=[call]))
            messages.append({"role": "tool", "content": text(), "tool_call_id": call["id"]})
        messages.append(answer(content=text()))
    return messages, [{"type": "function", "function": tool}] if calls else None


def as_served(messages, thought, arguments, content, tool_role):
    """One of the ways in which a client may send the messages."""
    for given in messages:
        message = dict(given)
        message["role"] = message["role"].replace("tool", tool_role)
        said = message.pop("reasoning_content", None)
        if said and thought == "inline":
            message["content"] = f"<think>\n{said}\n</think>\n\n{message['content']}"
        parts = [{"type": "text", "text": message["content"]}] * bool(message["content"])
        if content == "parts":
            message["content"] = parts
        elif content == "null":
            message["content"] = message["content"] or None
        if said and thought == "part":
            message["content"] = [{"type": "thinking", "thinking": said}, *parts]
        elif said and thought == "keys":
            message |= dict.fromkeys(["reasoning_content", "reasoning", "thinking"], said)
        if "tool_calls" in message and arguments == "text":
            [call] = message["tool_calls"]
            written = call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}
            message["tool_calls"] = [call | {"function": written}]
        yield message


def renderings(model, source, messages, tools, **arguments):
    ways = ["keys", "inline", "part"], ["object", "text"], ["text", "null", "parts"]
    for way in itertools.product(*ways, ["tool", "environment"][: 1 + ("environment" in source)]):
        try:
            yield model.render(source, list(as_served(messages, *way)), tools, **arguments)
        except Exception:  # the template does not take this way
            continue


def without(messages, tools, kinds):
    kept = []
    for given in messages:
        message = dict(given)
        if "call_text" in kinds and "tool_calls" in message:
            message["content"] = ""
        if "thoughts" in kinds:
            message.pop("reasoning_content", None)
        kind = {"system": "system", "tool": "tool_results"}.get(message["role"])
        if ("tool_calls" if "tool_calls" in message else kind) not in kinds:
            kept.append(message)
    return kept, None if "tools" in kinds else tools


def words(value):
    return WORD.findall(json.dumps(value))


def assert_follows_the_rule(model, source, messages, tools, arguments, records):
    turns = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    found = [(ids, *span) for ids, labels in records for span in trained_spans(labels)]
    assert len(found) == len(turns)
    for at, (ids, start, end) in zip(turns, found, strict=True):
        prompts = renderings(
            model, source, messages[:at], tools, add_generation_prompt=True, **arguments
        )
        context, trained = model.decode(ids[:start]), model.decode(ids[start:end])
        assert context in prompts
        assert ids[:start] == model.reference.encode(context, add_special_tokens=False)
        assert set(words(trained)) == set(words(messages[at]))
        last = model.reference.encode(trained.rstrip(), add_special_tokens=False)[-1]
        assert model.reference.added_tokens_decoder[last].special
        if re.search(r"<think>\s*$", context):
            assert trained.count("</think>") == 1
            assert "<think>" not in trained

    texts = [model.decode(ids) for ids, _ in records]
    assert set(words(texts)) == set(words([messages, tools]))
    # As few as are exact: no record is the start of the next.
    for (ids, labels), (later, _) in itertools.pairwise(records):
        end = trained_spans(labels)[-1][1]
        assert ids[:end] != later[:end]


def is_beyond_the_template(model, source, messages, tools, arguments):
    """Whether no way of sending the chat shows all of some turn, or all of the context."""
    everywhere = set()
    for at, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        ended = list(renderings(model, source, messages[: at + 1], tools, **arguments))
        prompts = list(
            renderings(model, source, messages[:at], tools, add_generation_prompt=True, **arguments)
        )
        if not prompts or not any(set(words(message)) <= set(words(text)) for text in ended):
            return True
        everywhere |= set(words(prompts[0]))
    context = [message for message in messages if message["role"] != "assistant"]
    shows_tools = not tools or any("Looks it up" in text for text in ended + prompts)
    return not shows_tools or not set(words(context)) <= everywhere


@pytest.mark.long_except("gemma3", "gptoss", "llama3_1", "phi3", "qwen3")
@pytest.mark.parametrize("name", NAMES)
def test_each_turn_is_trained_whole_after_the_prompt_of_serving(model, name):
    source, draw = DATE + template(name), random.Random(name)
    shapes = [(False, False, 8), (True, False, 2), (False, True, 2), (True, True, 2)]
    for thinks, calls, exchanges in shapes:
        messages, tools = random_chat(draw, thinks=thinks, calls=calls, exchanges=exchanges)
        record, arguments, kinds = {"messages": messages, "tools": tools}, {}, []
        for _ in range(5):
            left = without(messages, tools, kinds)
            try:
                batch = encode(model.encoder(source, arguments=arguments, leave_out=kinds), record)
                break
            except RecordError as refusal:
                said = str(refusal)
            if switch := re.search(r"data\.template_args\.(\w+)=true", said):
                arguments[switch[1]] = True
                continue
            named = re.findall(r"\w+", said.partition("data.leave_out=")[2])
            assert set(named) > set(kinds), said
            # Any template prints a thought in the content, but that is no place for one.
            has_no_place = "thoughts" in set(named) - set(kinds) and "think>" not in source
            assert has_no_place or is_beyond_the_template(model, source, *left, arguments), said
            kinds = named
        else:
            pytest.fail(said)
        assert_follows_the_rule(model, source, *left, arguments, records_of(batch))
