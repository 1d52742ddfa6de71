"""A chat gives the same tokens in whichever tool's spelling it is written."""

import json

import pytest
from chatting import Model, chat, template

from sluice._data.columns import Columns
from sluice._data.errors import RecordError, UnusableRecordError

QWEN = template("qwen3_training")  # it keeps every thought
FUNCTION = {"name": "add", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"name": "add", "arguments": {"a": 1, "b": None}}
IN_TEXT = CALL | {"arguments": json.dumps(CALL["arguments"])}
WRAPPED = {"type": "function", "function": CALL}
LANGCHAINS = {"type": "tool_call", "id": "1", "name": "add", "args": CALL["arguments"]}
ANTHROPICS = {"type": "tool_use", "id": "1", "name": "add", "input": CALL["arguments"]}
USER, ANSWER = chat("q", "a")
SYSTEM = {"role": "system", "content": "s"}
SEALED = {"type": "reasoning.encrypted", "data": "x"}
RESULT = {"role": "tool", "content": '{"sum": 2}'}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("model"), [QWEN, template("llama3_1")])


def assistant(**fields):
    return {"role": "assistant", **fields}


def said(*turns):
    return [{"from": speaker, "value": text} for speaker, text in turns]


def part(text, **fields):
    return {"type": "text", "text": text, **fields}


@pytest.mark.parametrize(
    "calling",
    [
        [
            assistant(
                content=None, tool_calls=[{"id": "1", "type": "function", "function": IN_TEXT}]
            )
        ],
        [assistant(tool_calls=[CALL], function_call=None, refusal=None, name=None)],
        [assistant(content="", tool_calls=json.dumps([WRAPPED]))],
        [assistant(content="", tool_calls=[json.dumps(CALL)])],
        [
            assistant(
                content="", tool_calls=[CALL | {"arguments": json.dumps(IN_TEXT["arguments"])}]
            )
        ],
        [assistant(content=None, function_call=IN_TEXT, tool_calls=[])],
        [{"role": "tool_call", "content": json.dumps(CALL)}],
        said(("function_call", json.dumps([CALL]))),
        said(("function_call", f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>")),
        [assistant(content="", tool_calls=[LANGCHAINS])],
        [assistant(content=[ANTHROPICS])],
        [assistant(content=[ANTHROPICS], tool_calls=[LANGCHAINS])],
        [{"role": "tool_call", "content": json.dumps(ANTHROPICS)}],
        [assistant(content=[{"type": "tool_call", "value": json.dumps(CALL)}], loss_weight=1.0)],
        [assistant(content=None, function_calls=json.dumps([CALL]))],
        [assistant(content=None, function_calls="add(a=1, b=null)")],
    ],
)
def test_calls(model, calling):
    expected = model.render(QWEN, [USER, assistant(content="", tool_calls=[WRAPPED])])
    assert model.texts(QWEN, {"messages": [USER, *calling]}) == [expected]


def test_calls_that_are_messages_of_their_own_join_the_turn(model):
    turn = assistant(content="a", reasoning_content="t", tool_calls=[WRAPPED] * 2)
    call = {"role": "tool_call", "content": json.dumps(CALL)}
    of_swift = [USER, assistant(content="<think>t</think>a"), call, call]
    assert model.texts(QWEN, {"messages": of_swift}) == [model.render(QWEN, [USER, turn])]
    of_factory = said(
        ("human", "q"), ("function_call", f"<think>t</think>{json.dumps([CALL] * 2)}")
    )
    expected = model.render(QWEN, [USER, turn | {"content": ""}])
    assert model.texts(QWEN, {"conversations": of_factory}) == [expected]


@pytest.mark.parametrize("role", ["ipython", "function", "tool_response", "Observation"])
@pytest.mark.parametrize("content", [{"sum": 2}, [part(RESULT["content"])]])
def test_results(model, role, content):
    calling = [USER, assistant(content="", tool_calls=[WRAPPED])]
    record = {"messages": [*calling, {"role": role, "content": content}, ANSWER]}
    assert model.texts(QWEN, record) == [model.render(QWEN, [*calling, RESULT, ANSWER])]


@pytest.mark.parametrize(
    "columns",
    [
        {"tools": json.dumps(TOOLS)},
        {"tools": [json.dumps(TOOLS[0])]},
        {"tools": [FUNCTION | {"description": None}]},
        {"tools": [{"type": "function", "name": "add", "parameters": '{"type": "object"}'}]},
        {"functions": [FUNCTION]},
        {"tools": [{"name": "add", "input_schema": {"type": "object"}}]},
    ],
)
def test_tools(model, columns):
    expected = model.render(QWEN, [USER, ANSWER], TOOLS)
    assert model.texts(QWEN, {"messages": [USER, ANSWER]} | columns) == [expected]


@pytest.mark.parametrize(
    "fields",
    [
        {"content": "a", "reasoning": "t", "reasoning_content": "t"},
        {"content": "a", "thinking": "t", "reasoning_content": None},
        {"content": "<think>t</think>a"},
        {"content": "t\n</think>\n\na"},
        {"content": [{"type": "thinking", "thinking": "t", "text": None}, part("a")]},
        {"content": [{"type": "thinking", "thinking": [part("t")]}, part("a")]},
        {"content": [{"type": "reasoning", "value": "t"}, {"type": "text", "value": "a"}]},
        {"content": [{"type": "reasoning", "summary": [part("t", type="summary_text")]}, "a"]},
        {"content": "a", "reasoning_details": [part("t", type="reasoning.text"), SEALED]},
        {"content": "a", "reasoning": "t", "reasoning_details": [part("t", type="reasoning.text")]},
        {"content": "a", "thinking_blocks": [{"type": "thinking", "thinking": "t", "id": "1"}]},
        {"content": "a", "tool_plan": "t"},
        {"content": "<|channel>thought\nt\n<channel|>a"},
    ],
)
def test_thoughts(model, fields):
    expected = model.render(QWEN, [USER, assistant(content="a", reasoning_content="t")])
    assert model.texts(QWEN, {"messages": [USER, assistant(**fields)]}) == [expected]


@pytest.mark.parametrize(
    "record",
    [
        {"conversations": said(("human", "p"), ("bot", "b"), ("USER", "q"), ("model", "a"))},
        {"conversation": [{"human": "p", "assistant": "b"}, {"assistant": "a", "human": "q"}]},
        {"query": "q", "response": "a", "history": [["p", "b"]]},
        {"messages": [*chat("p", "b"), USER, ANSWER | {"tool_calls": []}], "tools": []},
    ],
)
def test_plain_chats(model, record):
    source = template("llama3_1")
    assert model.texts(source, record) == [model.render(source, chat("p", "b", "q", "a"))]


def test_a_records_own_variables_win(model):
    source, arguments = template("llama3_1"), {"date_string": "1 May"}
    for given, date in [({"date_string": "2 May"}, "2 May"), ({"date_string": None}, "1 May")]:
        record = {"messages": [USER, ANSWER], "chat_template_kwargs": json.dumps(given)}
        expected = model.render(source, [USER, ANSWER], date_string=date)
        assert model.texts(source, record, arguments=arguments) == [expected]


@pytest.mark.parametrize(
    "key", ["weight", "loss", "loss_mask", "loss_scale", "loss_weight", "train", "training"]
)
def test_flags(model, key):
    for flag, expected in [(False, ["4"]), (0.0, ["4"]), ("0", ["4"]), (1, ["5", "4"])]:
        messages = chat("2+2?", "5", "Check again.", "4")
        messages[1][key], messages[3][key] = flag, None
        [turns] = model.turns(template("qwen2_5"), {"messages": messages})
        assert turns == [answer + "<|im_end|>" for answer in expected]


@pytest.mark.parametrize(
    "fields",
    [
        {"content": [part("No."), part(" No.", train=False), part(" Yes.", weight=1)]},
        {
            "content": "No. No. Yes.",
            "train_detail": [
                {"begin_offset": 0, "end_offset": 2, "train": True},
                {"begin_offset": 3, "end_offset": 6, "train": False},
                {"begin_offset": 7, "end_offset": 11, "train": True},
            ],
        },
    ],
)
def test_flags_on_parts_of_an_answer(model, fields):
    record = {"messages": [USER, assistant(**fields)]}
    assert model.turns(template("qwen2_5"), record) == [["No.", " Yes.<|im_end|>"]]


@pytest.mark.parametrize(
    ("key", "good", "bad"),
    [
        ("label", [True, "True", 1, 2, "sports", None], [False, "false"]),
        ("kto_tag", [True, "True", 1, None], [False, "false", 0, "0"]),
    ],
)
def test_an_answer_that_is_labelled_bad_is_not_trained(model, key, good, bad):
    for record in ({"prompt": "q", "completion": "a"}, {"messages": [USER, ANSWER]}):
        expected = model.records(QWEN, record)
        for label in good:
            assert model.records(QWEN, record | {key: label}) == expected
        for label in bad:
            with pytest.raises(UnusableRecordError, match="labelled as a bad answer"):
                model.records(QWEN, record | {key: label})
            assert model.records(QWEN, record | {key: label}, leave_out=["label"]) == expected


@pytest.mark.parametrize(
    ("answer", "label", "words"),
    [
        ("entailed", {"label": 0}, "leave_out=label.*columns.kto_tag=label"),
        ("entailed", {"label": "0"}, "leave_out=label.*columns.kto_tag=label"),
        ("False", {"label": False}, "leave_out=label.*columns.kto_tag=label"),
        ("a", {"kto_tag": "sports"}, "expected 0, 1, true or false.*leave_out=label"),
    ],
)
def test_a_label_that_is_unclear_is_an_error(model, answer, label, words):
    record = {"instruction": "q", "output": answer} | label
    with pytest.raises(RecordError, match=words) as refusal:
        model.records(QWEN, record)
    assert not isinstance(refusal.value, UnusableRecordError)
    assert model.texts(QWEN, record, leave_out=["label"]) == [model.render(QWEN, chat("q", answer))]


def test_a_label_that_is_the_answer_is_ignored(model):
    record = {"instruction": "q", "output": "0", "label": 0}
    assert model.texts(QWEN, record) == [model.render(QWEN, chat("q", "0"))]


def test_any_column_can_be_named_as_ktos():
    bound = Columns(None, {"kto_tag": "label"}).bind("messages", ["messages", "label"])
    assert bound == {"messages": "messages", "kto_tag": "label"}


def test_results_among_the_users_parts(model):
    result = {"type": "tool_result", "tool_use_id": "1", "content": [part(RESULT["content"])]}
    given = [USER, assistant(content=[ANTHROPICS]), USER | {"content": [result, part("q")]}, ANSWER]
    expected = [USER, assistant(content="", tool_calls=[WRAPPED]), RESULT, USER, ANSWER]
    assert model.texts(QWEN, {"messages": given}) == [model.render(QWEN, expected)]


@pytest.mark.parametrize("found", [{"type": "text", "url": "u"}, part("one", score=0.9)])
def test_a_result_that_only_looks_like_parts_is_data(model, found):
    messages = [USER, assistant(tool_calls=[CALL]), RESULT | {"content": [found]}, ANSWER]
    assert json.dumps([found]) in model.texts(QWEN, {"messages": messages})[0]


@pytest.mark.parametrize("columns", [{}, {"tools": TOOLS}])
@pytest.mark.parametrize("declared", [{"tools": TOOLS}, {"functions": json.dumps(TOOLS)}])
def test_tools_on_a_message(model, declared, columns):
    record = {"messages": [SYSTEM | declared, USER, ANSWER]} | columns
    assert model.texts(QWEN, record) == [model.render(QWEN, [SYSTEM, USER, ANSWER], TOOLS)]


def test_bookkeeping_is_accepted(model):
    kept = {"id": "1", "timestamp": 5, "annotations": [], "metadata": {"by": "me"}}
    given = assistant(content=[part("", **kept)], tool_calls=[{"name": "add"} | kept], refusal=None)
    plain = assistant(content="", tool_calls=[{"name": "add", "arguments": {}}])
    record = {"messages": [USER | kept, given | kept]}
    assert model.texts(QWEN, record) == [model.render(QWEN, [USER, plain])]


def test_a_call_is_trained_after_words_that_are_not(model):
    call = {"role": "tool_call", "content": json.dumps(CALL), "loss": True}
    trained = f"\n<tool_call>\n{json.dumps(CALL)}\n</tool_call><|im_end|>"
    for name, words in [("qwen2_5", "add"), ("qwen3", "<think>t</think>add")]:
        record = {"messages": [USER, assistant(content=words, loss=False), call]}
        assert model.turns(template(name), record) == [[trained]]
    record = {"messages": [USER, assistant(content="a", loss=False), call]}
    with pytest.raises(RecordError, match=r"data\.leave_out=call_text"):
        model.turns(template("llama3_1"), record)
    assert model.turns(template("llama3_1"), record, leave_out=["call_text"]) == [
        ['{"name": "add", "parameters": {"a": 1, "b": null}}<|eot_id|>']
    ]


@pytest.mark.parametrize(
    "thought",
    [{"type": "thinking", "thinking": "a", "train": False}, part("<think>a</think>", train=False)],
)
def test_a_flag_on_a_thought(model, thought):
    record = {"messages": [USER, assistant(content=[thought, part("a")])]}
    whole = model.render(template("qwen3"), [USER, ANSWER | {"reasoning_content": "a"}])
    assert model.texts(template("qwen3"), record) == [whole]
    assert model.turns(template("qwen3"), record) == [["a<|im_end|>"]]


@pytest.mark.parametrize(
    ("prompt", "own"),
    [
        ([SYSTEM], [USER]),
        ([SYSTEM, USER], [USER]),
        ([SYSTEM, USER], [SYSTEM, USER]),
        ([USER], [SYSTEM, USER]),
    ],
)
def test_a_prompt_goes_before_whole_chats_once(model, prompt, own):
    sides = {"chosen": [*own, ANSWER], "rejected": [*own, assistant(content="b")]}
    expected = [model.render(QWEN, [SYSTEM, *chat("q", answer)]) for answer in "ab"]
    assert model.texts(QWEN, {"prompt": prompt} | sides, use="pairs") == expected


def test_pairs(model):
    expected = [model.render(QWEN, chat("q", answer)) for answer in "ab"]
    for record in (
        {"messages": [USER, ANSWER], "rejected_response": "b"},
        {"messages": [USER, ANSWER], "rejected_messages": chat("q", "b")},
        {"query": "q", "response": "a", "rejected_response": "b"},
        {"conversations": [USER], "chosen": ANSWER, "rejected": said(("gpt", "b"))[0]},
    ):
        assert model.texts(QWEN, record, use="pairs") == expected


@pytest.mark.parametrize(
    ("message", "words"),
    [
        (said(("function_call", "add(1)"))[0], "has the function_call 'add"),
        (said(("function_call", "[]"))[0], "has the function_call"),
        (assistant(tool_calls=[{"arguments": {}}]), "has the function_call"),
        (assistant(tool_calls=[CALL | {"arguments": "{a"}]), "arguments for add; expected a JSON"),
        (assistant(content="a", weight=0.5), "weight is 0.5; expected 0, 1"),
        (assistant(content="a", train_detail=[1]), "has the train_detail"),
        (assistant(content=[{"words": "a"}]), "has the content"),
        (assistant(content=[{"type": "text", "url": "u"}]), "has the content.*url"),
        (assistant(content=[{"type": "reasoning", "steps": ["t"]}]), "has the content.*steps"),
        (assistant(content="a", reasoning_details=[SEALED]), "reasoning.encrypted"),
        (assistant(tool_calls=[{"name": "add", "params": {"a": 1}}]), "'params' and no arguments"),
        (assistant(function_calls="add(1)"), "has the function_call"),
        (assistant(content=["a", ANTHROPICS | {"train": False}]), "a call that is not trained"),
        (USER | {"tool_calls": [CALL]}, "only the assistant makes them"),
    ],
)
def test_a_malformed_message_is_named(model, message, words):
    with pytest.raises(RecordError, match=words):
        model.records(QWEN, {"messages": [USER, message]})
