"""Completions are those of transformers' `generate`."""

import json
from collections import Counter

import pytest
import torch
import transformers

import oracle
from harness import (
    CHECKOUT,
    OFFLOADED,
    PROGRAM,
    assert_same_bits,
    completions,
    random_records,
)
from objectives import MODEL
from oracle import FAMILIES, LLAMA, RECIPE, VOCABULARY

PROMPTS = [it["input_ids"] for it in random_records([5, 140, 1, 33, 12], VOCABULARY)]


@pytest.mark.long_except("gpt2", "gemma3_text")
@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_completions_of_every_family(sluice, family):
    folder = oracle.save_model(FAMILIES[family], sluice.folder / "model")

    def compare():
        done = sluice.generate(folder, PROMPTS, "--max-tokens=15", "train.generation_batch=2")
        model = oracle.load_model(folder)
        assert completions(done) == [oracle.complete_greedily(model, it, 15) for it in PROMPTS]

    compare()
    oracle.forbid_repeats(folder)
    compare()


@pytest.mark.long_except("phi3-long-3")
@pytest.mark.parametrize(("family", "slots"), [("phi3-long", 3), ("gemma3_text", 20)])
def test_copies_of_a_prompt_go_on_as_if_each_had_run_it(sluice, family, slots):
    """With few slots a copy finds its source at any stage, even once LongRoPE has remade it."""
    folder = oracle.save_model(FAMILIES[family], sluice.folder / "model")
    copies = [it for it in PROMPTS[:4] for _ in range(6)]
    flags = ["--temperature=1", "--max-tokens=15", "--stop", "0,1,2,3,4,5,6,7"]
    shared = completions(sluice.generate(folder, copies, *flags, f"train.generation_batch={slots}"))
    assert len(set(map(len, shared))) > 3
    assert shared == completions(
        sluice.generate(folder, copies, *flags, "train.generation_batch=1")
    )


def test_sequences_that_outgrow_the_cache_take_turns(sluice):
    """A third of the budget has room for 36 pages. Seven sequences start, and would need 51."""
    config = LLAMA | {"num_hidden_layers": 6, "num_key_value_heads": 6, "head_dim": 512}
    folder = oracle.save_model(config, sluice.folder / "model")
    prompts = [PROMPTS[0], *[PROMPTS[3]] * 3, PROMPTS[2], *[PROMPTS[4]] * 3]
    flags = ["--temperature=1", "--max-tokens=100", "--suppress=2"]
    crowded = sluice.generate(folder, prompts, *flags, "memory.device_budget=450MiB")
    assert "streamed" not in crowded.stderr
    assert completions(crowded) == completions(sluice.generate(folder, prompts, *flags))


@pytest.mark.long
@pytest.mark.parametrize("ranks", [1, 3])
def test_a_pretrained_model_with_a_rank_that_stops_at_its_first_token(sluice, ranks):
    name = "openai-community/gpt2"
    questions = ["Thank you, in Japanese, is", "1, 2, 3, 4, 5, 6,", "Two and two make"]
    model = oracle.load_model(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompts = tokenizer(questions).input_ids
    ends = [tokenizer.eos_token_id, *oracle.complete_greedily(model, prompts[1], 1)]
    expected = [oracle.complete_greedily(model, it, 20, eos_token_id=ends) for it in prompts]
    assert [len(ids) > 1 for ids in expected] == [True, False, True]

    done = sluice.generate(name, questions, "--max-tokens=20", "--stop", ends[1], ranks=ranks)
    assert completions(done) == expected
    assert completions(done, "truncated") == [ids[-1] not in ends for ids in expected]
    texts = tokenizer.batch_decode(expected, skip_special_tokens=True)
    assert completions(done, "completion") == texts


@pytest.mark.long
def test_one_prompt_prints_its_completion_alone(sluice):
    name, prompt = "openai-community/gpt2", "水門と水門と水門と"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = oracle.complete_greedily(oracle.load_model(name), tokenizer(prompt).input_ids, 14)
    arguments = [name, "train.device=cpu", "--prompt", prompt, "--max-tokens", "14"]
    done = sluice.call([PROGRAM, "generate", *arguments])
    assert done.stdout == tokenizer.decode(ids) + "\n"
    assert "\ufffd" in tokenizer.batch_decode([[token] for token in ids])


def test_weights_that_do_not_fit_are_streamed_also_by_ranks_that_have_finished(sluice):
    config = LLAMA | {"hidden_size": 192, "num_hidden_layers": 24}
    model = oracle.load_model(oracle.save_model(config, sluice.folder / "model"))
    prompts = [PROMPTS[0], PROMPTS[4]]  # the third rank has none
    stop = oracle.complete_greedily(model, prompts[0], 1)
    arguments = ["memory.device_budget=12MiB", "--max-tokens=6", "--stop", *stop]
    done = sluice.generate(sluice.folder / "model", prompts, *arguments, ranks=3)
    assert "they are streamed" in done.stderr
    expected = [oracle.complete_greedily(model, it, 6, eos_token_id=[2, *stop]) for it in prompts]
    assert completions(done) == expected
    assert len(expected[1]) > 1


@pytest.mark.long_except("repetition_penalty-max_new_tokens")
@pytest.mark.parametrize(
    "config",
    [
        {"repetition_penalty": 1.7, "max_new_tokens": 19},
        {"repetition_penalty": 0.5, "no_repeat_ngram_size": 3, "max_length": 150},
        {"suppress_tokens": [1], "begin_suppress_tokens": list(range(2, 60)), "max_new_tokens": 9},
        {"eos_token_id": list(range(50)), "min_new_tokens": 4, "max_new_tokens": 12},
        {"eos_token_id": list(range(50)), "min_length": 14, "max_new_tokens": 15},
        {
            "bad_words_ids": [[it] for it in range(40)]
            + [[40 + it // 30, 70 + it % 30] for it in range(1800)],
            "max_new_tokens": 12,
        },
    ],
    ids=lambda config: "-".join(config),
)
def test_the_generation_config_is_followed_as_transformers_does(sluice, config):
    folder = oracle.save_model(LLAMA, sluice.folder / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 2} | config))
    model = oracle.load_model(folder)
    inputs = [torch.tensor([prompt]) for prompt in PROMPTS]
    expected = [
        model.generate(ids, attention_mask=torch.ones_like(ids))[0, ids.shape[1] :].tolist()
        for ids in inputs
    ]
    assert completions(sluice.generate(folder, PROMPTS, "train.generation_batch=3")) == expected
    plain = sluice.generate(folder, PROMPTS, "--no-generation-config", "--max-tokens=9")
    assert completions(plain) != [ids[:9] for ids in expected]


def test_stop_strings_end_a_completion_and_beams_are_refused(sluice):
    folder = oracle.save_model(MODEL, sluice.folder / "model")
    (endless,) = completions(
        sluice.generate(
            folder, ["ab"], "--max-tokens=40", "--suppress", ",".join(map(str, range(128, 256)))
        )
    )
    stop = bytes(endless[20:23])
    config = {"stop_strings": [stop.decode()], "suppress_tokens": list(range(128, 256))}
    (folder / "generation_config.json").write_text(json.dumps(config))
    end = bytes(endless).index(stop) + len(stop)
    assert completions(sluice.generate(folder, ["ab"])) == [endless[:end]]

    (folder / "generation_config.json").write_text('{"num_beams": 4}')
    assert "num_beams is 4" in sluice.generate(folder, ["ab"], status=2).stderr


@pytest.mark.long_except("arguments3-*")
@pytest.mark.parametrize(
    ("arguments", "config"),
    [
        ({"top_k": 0, "top_p": 1}, {}),
        ({"top_k": 7, "top_p": 1}, {}),
        ({"top_k": 0, "top_p": 0.5}, {}),
        ({"top_k": 20, "top_p": 0.6}, {}),
        ({}, {"do_sample": True}),
        ({"top_p": 0.9}, {"do_sample": True, "min_p": 0.2, "repetition_penalty": 3.0}),
    ],
)
def test_samples_have_transformers_distribution(sluice, arguments, config):
    folder = oracle.save_model(LLAMA, sluice.folder / "model")
    banned = oracle.complete_greedily(oracle.load_model(folder), PROMPTS[0], 1)
    (folder / "generation_config.json").write_text(json.dumps(config))
    scores = (
        oracle.load_model(folder)
        .generate(
            torch.tensor(PROMPTS[:1]),
            do_sample=True,
            temperature=0.5,
            suppress_tokens=banned,
            max_new_tokens=1,
            output_scores=True,
            return_dict_in_generate=True,
            **arguments,
        )
        .scores
    )
    draws = 4000
    expected = draws * scores[0][0].softmax(0)

    flags = [f"--{key.replace('_', '-')}={value}" for key, value in arguments.items()]
    flags += ["--temperature=0.5", "--suppress", *banned]
    done = sluice.generate(folder, PROMPTS[:1] * draws, *flags, "--max-tokens=1")
    counts = Counter(ids[0] for ids in completions(done))
    possible = expected.nonzero().flatten().tolist()
    assert counts.keys() <= set(possible)
    # Pearson's statistic has a mean of about len(possible), and twice that as its variance.
    statistic = sum((counts[token] - expected[token]) ** 2 / expected[token] for token in possible)
    assert statistic < len(possible) + 4 * (2 * len(possible)) ** 0.5


@pytest.mark.long
def test_samples_follow_the_seed_and_not_the_ranks(sluice):
    folder = oracle.save_model(LLAMA, sluice.folder / "model")
    (folder / "generation_config.json").write_text('{"do_sample": true, "temperature": 0.9}')

    def sampled(*arguments, ranks=None):
        done = sluice.generate(folder, PROMPTS, "--max-tokens=8", *arguments, ranks=ranks)
        return completions(done)

    first = sampled("--seed=1")
    assert sampled("--seed=1", "--temperature=0.9", "train.generation_batch=1", ranks=3) == first
    assert sampled("--seed=2") != first


@pytest.mark.long_except("changes0")
@pytest.mark.parametrize("changes", [{}, {"lora.rank": 3, "export.merge_lora": True}])
def test_samples_in_training_and_from_its_checkpoint(sluice, changes):
    settings = {"model.path": oracle.save_model(MODEL, sluice.folder / "model")} | RECIPE | changes
    settings |= {"model.tokenizer": "bytes", "data.train": sluice.prose(80)}
    settings |= {"data.sequence_length": 32, "train.steps": 6, "optimizer.lr": 2e-2}
    asking = {"samples.prompts": ["Sluice", "a"], "samples.max_new_tokens": 9}
    run = sluice.train(settings | asking | OFFLOADED | {"train.eval_every": 4}, ranks=3, chaos=1)
    assert_same_bits(run, sluice.train(settings, ranks=3))

    model = oracle.load_model(run.output / "model")
    ids = [oracle.complete_greedily(model, list(it), 9) for it in (b"Sluice", b"a")]
    samples = run.events("sample")
    assert [(it["step"], it["prompt"]) for it in samples[::2]] == [(4, "Sluice"), (6, "Sluice")]
    assert [it["completion"] for it in samples[2:]] == [
        bytes(it).decode(errors="replace") for it in ids
    ]
    assert completions(sluice.generate(run.output, ["Sluice", "a"], "--max-tokens=9")) == ids


@pytest.mark.long
def test_records_and_chats_serve_as_prompts(sluice):
    folder = oracle.save_model(MODEL, sluice.folder / "model")
    chat = [{"role": "system", "content": "s"}, {"role": "user", "content": "q"}]
    prompts = [{"question": "q", "answer": 1}, {"prompt": "q", "system": "s"}, {"messages": chat}]
    template = "data.chat_template={% for m in messages %}{{ m.content }};{% endfor %}"
    done = sluice.generate(folder, prompts, template, "--max-tokens=5", "--temperature=1e-50")
    model = oracle.load_model(folder)
    expected = [oracle.complete_greedily(model, list(it), 5) for it in (b"q;", b"s;q;", b"s;q;")]
    assert completions(done) == expected
    assert "no chat template is in use" in sluice.generate(folder, prompts, status=2).stderr
    assert "expected a file" in sluice.tool("generate", folder, "--prompts", folder, status=2)

    def first(record, *arguments):
        return completions(sluice.generate(folder, [record], "--max-tokens=5", *arguments))[0]

    assert first({"Question": "q", "system_prompt": "s"}, template) == expected[1]
    assert (
        first({"Title": "q;", "answer": 1, "response": 2}, "data.columns.prompt=Title")
        == expected[0]
    )
    both = {"prompt": "q", "messages": chat}
    assert first(both, template, "data.format=messages") == expected[1]
    assert "several formats" in sluice.generate(folder, [both], template, status=2).stderr


@pytest.mark.long
def test_bad_input_is_refused(sluice):
    folder = oracle.save_model(LLAMA, sluice.folder / "model")
    for prompts, arguments, words in [
        ([[1] * 160], [], "leaves no room"),
        ([[VOCABULARY]], [], "line 1 of"),
        ([], [], "has no prompts"),
        (["text"], [], "needs a tokenizer"),
        (PROMPTS, ["--prompt=more"], "either --prompt"),
        (PROMPTS, ["--top-p=0"], "--top-p"),
        (PROMPTS, ["--stop=101"], "vocabulary of 101"),
        (PROMPTS, ["optimizer.lr=1"], "has no bearing"),
    ]:
        assert words in sluice.generate(folder, prompts, *arguments, status=2).stderr


def test_the_planner_counts_the_cache(sluice):
    """Only the cache, and one layer's copy of it, grow with both the count and the length."""
    settings = {"model.path": CHECKOUT / "configs/models/llama-1b.json", "data.train": "none"}
    settings |= {"train.device": "cuda", "memory.device_budget": "500GiB", "train.micro_batch": 1}
    settings |= {"objective.type": "grpo", "train.global_batch": 512, "train.sweep": 1}

    def for_256_more(length):
        sized = settings | {"data.sequence_length": length}
        few, many = (
            sluice.plan(sized | {"train.generation_batch": count})["predicted_bytes"]["device"]
            for count in (256, 512)
        )
        return many - few

    model = json.loads(settings["model.path"].read_text())
    keys_and_values = 2 * model["num_key_value_heads"] * 64 * (model["num_hidden_layers"] + 1)
    with_allocators_slack = 1.02 * 256 * 2048 * keys_and_values * 2
    assert for_256_more(4096) - for_256_more(2048) == pytest.approx(with_allocators_slack, abs=4)
