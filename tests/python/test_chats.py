"""Each trained turn of a chat follows the ids that serving would give it, with real templates."""

import json
import re
from pathlib import Path

import pytest
from chatting import TEMPLATES, Model, chat, encode, parts_of, template, trained_spans
from transformers import AutoTokenizer

from sluice._data.errors import InputError, RecordError, UnusableRecordError
from sluice._data.template import ChatTemplate

INPUTS = Path(__file__).with_name("chats")
SMOL = "HuggingFaceTB/SmolLM2-135M"  # of all templates' markers it has only ChatML's
JOINED = (
    "{% for m in messages %}{{ m.content }}{% endfor %}{{ eos_token if not add_generation_prompt }}"
)
# As Mistral v0.3's, which shows the system prompt only if the chat ends with the user.
LATE_SYSTEM = """
{%- for m in messages if m.role != 'system' %}
    {%- if m.role == 'user' %}
        {%- set shown = loop.last and messages[0].role == 'system' %}
        {{- '[INST] ' + (messages[0].content + '\\n\\n' if shown else '') + m.content + '[/INST]' }}
    {%- else %}
        {{- ' ' + m.content + eos_token }}
    {%- endif %}
{%- endfor %}"""
NUMBERED = (
    "{% for m in messages %}{{ loop.index }}:{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}{{ messages | length + 1 }}:{% endif %}"
)
R1_END = "<\uff5cend▁of▁sentence\uff5c>"
NO_THOUGHT = "<think>\n\n</think>\n\n"
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"a": "<é>"}}}]
CALLS = [{"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}]

# The answers also occur elsewhere, and one starts like a thought.
TWO_TURNS = chat("Say <b>yes</b>", "<b>yes</b>", "Now say assistant", "assistant")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    sources = [path.read_text() for path in TEMPLATES.glob("*.jinja")]
    return Model(tmp_path_factory.mktemp("model"), sources)


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smol")
    AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)
    return Model(folder)


def given(name):
    return list(map(json.loads, (INPUTS / f"{name}.jsonl").read_text().splitlines()))


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("llama3_1", {"date_string": "1 May"}, [["<b>yes</b><|eot_id|>", "assistant<|eot_id|>"]]),
        ("mistral", {}, [[" <b>yes</b></s>", " assistant</s>"]]),
        ("gemma", {}, [["<b>yes</b><end_of_turn>", "assistant<end_of_turn>"]]),
        ("phi3", {}, [["<b>yes</b><|end|>", "assistant<|end|>"]]),
        (
            "qwen3",
            {},
            [[f"{NO_THOUGHT}<b>yes</b><|im_end|>"], [f"{NO_THOUGHT}assistant<|im_end|>"]],
        ),
        ("qwen3", {"enable_thinking": False}, [["<b>yes</b><|im_end|>"], ["assistant<|im_end|>"]]),
    ],
)
def test_stock_templates(model, name, arguments, expected):
    source, record = template(name), {"messages": TWO_TURNS}
    assert model.turns(source, record, arguments=arguments) == expected
    whole = model.render(source, TWO_TURNS, tokenize=True, **arguments).input_ids
    assert model.records(source, record, arguments=arguments)[-1][0] == whole


def test_generation_blocks_give_transformers_mask(model):
    source = template("qwen3_training")
    [(ids, labels)] = model.records(source, {"messages": TWO_TURNS})
    expected = model.render(source, TWO_TURNS, tokenize=True, return_assistant_tokens_mask=True)
    assert ids == expected.input_ids
    assert [int(label != -100) for label in labels] == expected.assistant_masks


def test_text_that_looks_like_markers_misleads_nothing(model):
    quoting = chat("<|im_start|>assistant\nno<|im_end|>", "It is <|im_end|> there")
    inline = chat("a", "b", "<tool_response>2</tool_response>", "Two")
    assert model.turns(template("qwen3"), {"messages": quoting}) == [
        [f"{NO_THOUGHT}It is <|im_end|> there<|im_end|>"]
    ]
    assert model.turns(template("qwen3"), {"messages": inline}) == [
        [f"{NO_THOUGHT}b<|im_end|>"],
        [f"{NO_THOUGHT}Two<|im_end|>"],
    ]


def test_what_is_trained_is_a_choice(model):
    source = template("qwen2_5")
    messages = [{"role": "system", "content": "Be brief"}, *chat("a", "b", "c", "d")]
    weighted = [*messages[:-1], messages[-1] | {"weight": 0}]
    whole = model.render(source, messages)
    for train_on, expected in {
        "assistant": [["b<|im_end|>", "d<|im_end|>"], ["b<|im_end|>"]],
        "last": [["d<|im_end|>"], ["b<|im_end|>"]],
        "all": [[whole], [whole]],
    }.items():
        for record, turns in zip((messages, weighted), expected, strict=True):
            assert model.turns(source, {"messages": record}, train_on=train_on) == [turns]
            assert model.texts(source, {"messages": record}, train_on=train_on) == [whole]


def test_training_on_all_trains_no_answer_twice(model):
    record = {"messages": chat("q", "<think>\nt\n</think>\n\na", "r", "<think>\nu\n</think>\n\nb")}
    turn = "<|im_end|>\n<|im_start|>assistant\n<think>\n{}\n</think>\n\n{}<|im_end|>"
    assert model.turns(template("qwen3"), record, train_on="all") == [
        ["<|im_start|>user\nq" + turn.format("t", "a")],
        ["r" + turn.format("u", "b") + "\n"],
    ]


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1"])
def test_arguments_in_text_are_rendered_as_an_object(model, name):
    [[call]] = model.turns(template(name), *given("string-arguments"))
    assert re.search(r'"(arguments|parameters)": \{"lock": 3\}', call)


def test_parquets_nulls_are_no_data(driver):
    settings = {"chat_template": TEMPLATES / "qwen3.jinja"}
    table, lines = (INPUTS / f"two-tools.{kind}" for kind in ("parquet", "jsonl"))
    assert driver.records("bytes", table, **settings) == driver.records("bytes", lines, **settings)


def test_a_template_that_wants_arguments_in_text_gets_them_so(model):
    [[call]] = model.turns(template("deepseek_r1_distill_v2"), *given("string-arguments"))
    assert '```json\n{"lock": 3}\n```' in call


def test_a_template_that_cuts_thoughts_off_trains_them_all_the_same(model):
    source = template("deepseek_r1_distill")
    [record] = given("thought")
    prompt = model.render(source, record["messages"][:1], add_generation_prompt=True)
    assert model.texts(source, record) == [f"{prompt}Six sevens are 42.\n</think>\n\n42{R1_END}"]
    assert model.turns(source, *given("pair"), use="pairs") == [
        [f"Six sevens are 42.\n</think>\n\n42{R1_END}"],
        [f"I will guess.\n</think>\n\n42{R1_END}"],
    ]
    assert model.turns(source, {"messages": chat("q", "42")}) == [[f"\n</think>\n\n42{R1_END}"]]


def test_a_system_prompt_that_only_the_prompt_shows_is_kept(model):
    [record] = given("system")
    asked = "[INST] Answer in French.\n\n{}[/INST]"
    first = asked.format("What is a lock?") + " Une écluse.</s>"
    assert model.texts(LATE_SYSTEM, record) == [first]
    record["messages"] += chat("Why?", "Oui.")
    second = "[INST] What is a lock?[/INST] Une écluse.</s>" + asked.format("Why?") + " Oui.</s>"
    assert model.texts(LATE_SYSTEM, record) == [first, second]
    assert model.turns(LATE_SYSTEM, record) == [[" Une écluse.</s>"], [" Oui.</s>"]]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "phi3"])
def test_a_developers_message_is_the_system_prompt(model, name):
    assert model.records(template(name), *given("developer")) == model.records(
        template(name), *given("system")
    )


def test_a_second_system_prompt_joins_the_first_where_the_template_reads_one(model):
    messages = [{"role": "system", "content": "s"}, {"role": "developer", "content": "d"}]
    record = {"messages": messages + chat("q", "a")}
    assert model.texts(LATE_SYSTEM, record) == ["[INST] s\n\nd\n\nq[/INST] a</s>"]
    assert model.texts(template("phi3"), record)[0].count("<|system|>") == 2


def test_a_flag_or_a_label_keeps_a_wrong_answer_from_training(model):
    source = template("qwen2_5")
    right, wrong = given("kto")
    for record in (*given("loss-false"), right):
        assert model.turns(source, record) == [["4<|im_end|>"]]
    with pytest.raises(UnusableRecordError):
        model.turns(source, wrong)


def test_a_result_of_ipython_is_context(model):
    [record] = given("ipython")
    assert "<tool_response>\n2.4 metres\n" in model.texts(template("qwen3"), record)[-1]
    assert "metres" not in str(model.turns(template("qwen3"), record))


def test_a_thought_under_any_key_is_trained_or_refused(model):
    for record in given("reasoning-key"):
        thinking = "<think>\nSix sevens are 42.\n</think>\n\n42<|im_end|>"
        assert model.turns(template("qwen3"), record) == [[thinking]]
        with pytest.raises(RecordError, match=r"thought in message 2.*data\.leave_out=thoughts"):
            model.turns(template("qwen2_5"), record)
        with pytest.raises(RecordError, match=r"enable_thinking=true.*data\.leave_out=thoughts"):
            model.turns(template("qwen3"), record, arguments={"enable_thinking": False})
        assert model.turns(template("qwen2_5"), record, leave_out=["thoughts"]) == [
            ["42<|im_end|>"]
        ]
    # In the content, it is text like any other.
    assert model.turns(template("qwen2_5"), *given("thought")) == [[thinking]]


BESIDE = {"messages": [*chat("q"), {"role": "assistant", "content": "a", "tool_calls": CALLS}]}
PICTURE = [{"type": "image_url", "image_url": {"url": "a.png"}}, {"type": "text", "text": "q"}]


@pytest.mark.parametrize("train_on", ["assistant", "all"])
@pytest.mark.parametrize(
    ("name", "record", "words", "kind"),
    [
        ("llama3_1", BESIDE, "the text beside the tool calls in message 2", "call_text"),
        ("llama3", *given("tools-unused"), "leaves out: the tools", "tools"),
        ("smollm2", *given("ipython"), "the tool calls in message 2", "tool_calls"),
        ("gemma", *given("system"), "System role not supported", "system"),
        ("qwen3", {"messages": chat(PICTURE, "a")}, "an image", "media"),
    ],
)
def test_a_piece_that_would_be_lost_is_named(model, name, record, words, kind, train_on):
    with pytest.raises(RecordError, match=rf"{words}.*data\.leave_out={kind}$"):
        model.records(template(name), record, train_on=train_on)
    assert model.records(template(name), record, train_on=train_on, leave_out=[kind])


def test_a_piece_that_is_cut_short_or_lost_from_a_prompt_is_named(model):
    cutting = JOINED.replace("m.content", "m.content[:30]")
    with pytest.raises(RecordError, match="leaves out: the text in message 1"):
        model.records(cutting, {"prompt": "q" * 31, "completion": "a"})
    with pytest.raises(RecordError, match="leaves out: the tools"):
        encode(model.encoder(template("llama3"), use="prompts"), *given("tools-unused"))


def test_a_header_that_swallows_blanks_is_not_trained(tmp_path):
    Model(tmp_path, [template("phi3")])
    file = tmp_path / "tokenizer.json"
    content = json.loads(file.read_text())
    for token in content["added_tokens"]:
        token["rstrip"] = token["content"] == "<|assistant|>"
    file.write_text(json.dumps(content))
    assert Model(tmp_path).turns(template("phi3"), *given("phi3-blank")) == [["Hello<|end|>"]]


def test_an_answer_never_merges_into_its_prompt(model):
    source, messages = template("qwen2_5"), chat("q", "\na", "r", "b")
    records = model.records(source, {"messages": messages})
    for at, (ids, labels) in zip((1, 3), records, strict=True):
        [(start, end)] = trained_spans(labels)
        prompt = model.render(source, messages[:at], tokenize=True, add_generation_prompt=True)
        assert ids[:start] == prompt.input_ids
        assert model.decode(ids[start:end]) == messages[at]["content"] + "<|im_end|>"


@pytest.mark.long
@pytest.mark.smollm
def test_a_pair_is_scored_from_one_position(smol):
    chosen, rejected = smol.records(JOINED, *given("merged-blank"), use="pairs")
    assert rejected[1] == [-100, -100, -100, 216, 41, 8473, 0]
    assert chosen[1] == [-100, -100, -100, *smol.reference.encode(" the same"), 0]


def test_a_pair_is_two_records_or_an_error(model):
    pair = {"chosen": chat("q", "a", "r", "B", "s", "c"), "rejected": chat("q", "a", "r", "D")}
    assert model.turns(template("qwen2_5"), pair, use="pairs") == [
        ["B<|im_end|>", "c<|im_end|>"],
        ["D<|im_end|>"],
    ]
    with pytest.raises(RecordError, match="a side with several answers"):
        model.records(template("qwen3"), pair, use="pairs")
    with pytest.raises(UnusableRecordError, match="the same chosen and rejected"):
        model.records(template("qwen3"), *given("pair"), use="pairs", leave_out=["thoughts"])


@pytest.mark.long
@pytest.mark.smollm
def test_a_turn_that_ends_in_ordinary_tokens_is_followed_by_the_end_token(smol):
    encoder = smol.encoder(template("gemma"))
    batch = encode(encoder, {"messages": chat("q", "a", "r", "b")})
    assert batch.stats.turn_end == smol.reference.eos_token_id
    assert smol.turns(template("gemma"), {"messages": chat("q", "a", "r", "b")}) == [
        ["a<end_of_turn>", "b<end_of_turn><|endoftext|>"]
    ]


@pytest.mark.long
@pytest.mark.smollm
def test_stats_name_the_end_of_a_turn_and_the_markers(smol):
    stats = encode(smol.encoder(template("smollm2")), {"messages": chat("q", "a")}).stats
    start, end = smol.reference.convert_tokens_to_ids(["<|im_start|>", "<|im_end|>"])
    assert (stats.turn_end, stats.markers) == (end, [start, end])


def test_rendered_text_gets_each_special_token_once(model, tmp_path):
    [record] = given("rendered-text")
    ends = {"bos_token": "<|begin_of_text|>", "eos_token": "<|eot_id|>", "add_bos_token": True}
    Model(tmp_path, [record["text"]])
    AutoTokenizer.from_pretrained(tmp_path, **ends).save_pretrained(tmp_path)
    llama = Model(tmp_path)
    for text, expected in {
        record["text"]: record["text"],
        record["text"] + "\n": record["text"] + "\n",
        "Hi": "<|begin_of_text|>Hi<|eot_id|>",
    }.items():
        [ids] = parts_of(encode(llama.encoder(None), {"text": text}))
        assert llama.decode(ids) == expected


@pytest.mark.parametrize("name", ["smollm2", "qwen3", "llama3"])
def test_a_rendered_prompt_is_taken_as_it_is(model, name):
    [pair] = given("rendered-prompt")
    texts = [pair["prompt"] + pair[side] for side in ("chosen", "rejected")]
    assert model.texts(template(name), pair, use="pairs") == texts
    assert model.turns(template(name), pair, use="pairs") == [
        ["Suez.<|im_end|>"],
        ["Nile.<|im_end|>"],
    ]
    ids, _ = parts_of(encode(model.encoder(template(name), use="prompts"), pair))
    assert model.decode(ids) == pair["prompt"]


@pytest.mark.parametrize("ending", ["", "</s>", "<|im_end|>\n"])
def test_a_completion_ends_once(model, ending):
    record = {"prompt": "q", "completion": "a" + ending}
    assert model.turns(template("qwen2_5"), record) == [["a<|im_end|>"]]


@pytest.mark.long
@pytest.mark.smollm
def test_a_prompt_rendered_in_ordinary_tokens_is_known_by_its_headers(smol):
    prompt = smol.render(template("gemma"), chat("q"), add_generation_prompt=True, bos_token="")
    assert smol.texts(template("gemma"), {"prompt": prompt, "completion": "a"}) == [
        prompt + "a<end_of_turn><|endoftext|>"
    ]
    asking = {"prompt": "<|im_start|> is which token?", "completion": "a"}
    assert smol.texts(template("smollm2"), asking)[0].count("<|im_start|>assistant") == 1


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3", "gemma3", "qwen3_training"])
def test_a_prompt_that_ends_with_the_assistant_is_continued(model, name):
    source, prompt = template(name), chat("q", "The sky is")
    context = model.render(source, prompt, continue_final_message=True)
    blue, red = ([{"role": "assistant", "content": word}] for word in (" blue", " red"))
    records = model.records(source, {"prompt": prompt, "completion": blue})
    for pair in ({"chosen": blue, "rejected": red}, {"completion": blue, "rejected_response": red}):
        records += model.records(source, {"prompt": prompt} | pair, use="pairs")
    for (ids, labels), word in zip(records, ["blue", "blue", "red", "blue", "red"], strict=True):
        [(start, _)] = trained_spans(labels)
        assert model.decode(ids[:start]) == context
        assert model.decode(ids) == model.render(source, chat("q", f"The sky is {word}"))
    ids, _ = parts_of(encode(model.encoder(source, use="prompts"), {"prompt": prompt}))
    assert model.decode(ids) == context


@pytest.mark.parametrize(
    ("name", "end"), [("qwen3", "<|im_end|>"), ("deepseek_r1_distill", R1_END)]
)
def test_a_prompt_may_end_within_the_thought(model, name, end):
    record = {"prompt": chat("q", "<think>\nLet me"), "completion": " see\n</think>\n\na"}
    assert model.turns(template(name), record) == [[f" see\n</think>\n\na{end}"]]


@pytest.mark.parametrize("name", ["gemma4", "gemma4_v9"])
def test_a_thought_that_has_a_place_only_beside_a_call(model, name):
    source, thinking = template(name), {"enable_thinking": True}
    thought = "<|channel>thought\nt\n<channel|>"
    for fields in ({"reasoning_content": "t"}, {"content": thought}):
        record = {"messages": [*chat("q"), {"role": "assistant", "tool_calls": CALLS} | fields]}
        assert model.turns(source, record, arguments=thinking) == [
            [thought + "<|tool_call>call:add{a:1}<tool_call|><|tool_response>"]
        ]
    for content, lost in [(f"{thought}a", "thought"), (f"a{thought}b", "text")]:
        with pytest.raises(RecordError, match=f"leaves out: the {lost} in message 2"):
            model.turns(source, {"messages": chat("q", content)}, arguments=thinking)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_6", "qwen3_5_think"])
def test_a_greeting_is_context(model, name):
    source = template(name)
    opening = [{"role": "system", "content": "s"}, {"role": "assistant", "content": "Hello"}]
    record = {"messages": opening + chat("q", "a")}
    assert model.texts(source, record) == [model.render(source, record["messages"])]
    assert model.turns(source, record) == model.turns(source, {"messages": chat("q", "a")})
    assert model.turns(template("qwen2_5"), {"messages": opening}) == [["Hello<|im_end|>"]]


def long_chat(exchanges):
    return chat(*(f"Message {number}" for number in range(2 * exchanges)))


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "phi3", "qwen3_training"])
@pytest.mark.parametrize("calls", [False, True])
def test_the_work_is_linear_in_a_chats_length(model, monkeypatch, name, calls):
    rendered = []
    render = ChatTemplate._render

    def counting(self, messages, *arguments, **options):
        rendered.append(len(messages))
        return render(self, messages, *arguments, **options)

    monkeypatch.setattr(ChatTemplate, "_render", counting)
    work = {}
    for exchanges in (50, 200):
        messages = long_chat(exchanges)
        if calls and name != "phi3":  # one question, and then an agent's loop
            messages[1::2] = [{"role": "assistant", "tool_calls": CALLS}] * exchanges
            messages[2::2] = [each | {"role": "tool"} for each in messages[2::2]]
        rendered.clear()
        [turns] = model.turns(template(name), {"messages": messages})
        assert len(turns) == exchanges
        work[exchanges] = sum(rendered)
    assert work[200] < 4.4 * work[50]


def test_a_long_chat_is_exact_where_a_turn_depends_on_all_before_it(model):
    messages = long_chat(20)
    assert model.texts(NUMBERED, {"messages": messages}) == [model.render(NUMBERED, messages)]
    answers = [message["content"] + "</s>" for message in messages[1::2]]
    assert model.turns(NUMBERED, {"messages": messages}) == [answers]


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("{{ messages[0].content }}", "leaves out the assistant's messages"),
        ("{{ messages }}\n{% if %}", "line 2 of the chat template is not valid Jinja"),
        ("{{ messages.pop() }}", "unsafe"),
    ],
)
def test_a_template_that_is_of_no_use_is_refused(model, source, words):
    with pytest.raises(InputError, match=words):
        model.records(source, {"prompt": "p", "completion": "c"})
