"""`sluice prepare`, and what a run on chats exports."""

import json
import os
import random
import signal
import subprocess
import time

import pytest
from processes import processes_in, wait_until
from transformers import AutoTokenizer, GenerationConfig

GPT2 = "openai-community/gpt2"  # it has no chat template
MODEL = {"model_type": "gpt2", "n_embd": 8, "n_head": 1, "n_layer": 1, "n_positions": 64}
MODEL |= {"vocab_size": 50257, "eos_token_id": 7}
MESSAGES = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello there"}]


@pytest.fixture
def settings(sluice):
    data = sluice.records([{"messages": MESSAGES}] * 3)
    return data | {"model.path": sluice.bare_model(MODEL), "model.tokenizer": "bytes"}


def prepare(sluice, settings, *flags):
    done = sluice.call(sluice.command("prepare", settings, flags=flags))
    assert done.returncode == 0, done.stderr
    return done


def test_shows_what_is_trained_and_warns_of_a_short_run(sluice, settings):
    done = prepare(sluice, settings, "--show", 1)
    assert done.stdout.endswith(
        '1: 34 tokens\n  context  "User:\\nHi\\n\\nAssistant:\\n"\n  trained  "Hello there\\n\\n"\n'
    )
    assert "only 1 step(s)" in done.stderr

    done = prepare(sluice, settings | {"train.epochs": 5, "train.global_batch": 2}, "--json")
    counts = {"records": 3, "dropped_records": 0, "tokens": 102, "rows": 3, "eval_rows": 0}
    assert json.loads(done.stdout) == counts | {"steps": 10}
    assert done.stderr == ""
    assert not (sluice.folder / "runs").exists()


@pytest.mark.long
def test_an_automatic_row_is_as_long_as_the_longest_chat(sluice, settings):
    long = [MESSAGES[0] | {"content": "a" * 2500}, MESSAGES[1]]
    settings |= sluice.records([{"messages": MESSAGES}, {"messages": long}])
    roomy = sluice.bare_model(MODEL | {"n_positions": 4096}, "roomy.json")
    assert "2 rows of up to 2,532" in prepare(sluice, settings | {"model.path": roomy}).stdout
    done = sluice.call(sluice.command("prepare", settings))
    assert done.returncode == 2
    assert "room for 64 tokens, too few for 1 of 2 records" in done.stderr


@pytest.mark.long
def test_no_copy_of_a_held_out_pair_is_trained(sluice, settings):
    pairs = [{"prompt": f"p{it}", "chosen": "a", "rejected": "b"} for it in range(30)]
    settings |= sluice.records(pairs * 3) | {"objective.type": "dpo", "data.eval": 0.1}
    counts = json.loads(prepare(sluice, settings, "--json").stdout)
    assert (counts["rows"], counts["eval_rows"], counts["dropped_records"]) == (81, 3, 6)


@pytest.mark.long
def test_the_export_is_served_as_it_was_trained(sluice, settings):
    settings |= {"model.tokenizer": GPT2, "checkpoint.at_end": False}
    assert 'trained  "Hello there<|endoftext|>"' in prepare(sluice, settings, "--show", 1).stdout
    lines = prepare(sluice, settings, "--show", 2, "--json").stdout.splitlines()
    run = sluice.train(settings)
    assert "only 1 step(s)" in run.done.stderr

    tokenizer = AutoTokenizer.from_pretrained(run.output / "model")
    ids = tokenizer.apply_chat_template(MESSAGES).input_ids
    prompt = tokenizer.apply_chat_template(MESSAGES[:1], add_generation_prompt=True).input_ids
    answer = tokenizer("Hello there<|endoftext|>").input_ids
    assert ids[: len(prompt) + len(answer)] == prompt + answer
    labels = [-100] * len(prompt) + answer + [-100] * (len(ids) - len(prompt) - len(answer))
    assert list(map(json.loads, lines)) == [{"input_ids": ids, "labels": labels}] * 2
    generation = GenerationConfig.from_pretrained(run.output / "model")
    assert generation.eos_token_id == [7, tokenizer.eos_token_id]


@pytest.mark.long
@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_goes_on_after_a_kill_to_the_same_bytes(sluice, settings, word_tokenizer, name):
    draw = random.Random(0)
    lines = [" ".join(draw.choices("ab", k=200)) for _ in range(2000)]
    if name.endswith(".jsonl"):
        lines = [json.dumps({"text": line}) for line in ["", *lines]]
    (sluice.folder / name).write_text("\n".join(lines))
    settings |= {"model.tokenizer": word_tokenizer, "data.train": name}
    cache = sluice.folder / "cache"

    # A draft is saved once it is a second old, so the job is held up for that long.
    job = subprocess.Popen(
        sluice.command("prepare", settings), cwd=sluice.folder, start_new_session=True
    )
    wait_until(lambda: any(cache.glob("*/tokens")))
    os.killpg(job.pid, signal.SIGSTOP)
    time.sleep(1)
    os.killpg(job.pid, signal.SIGCONT)
    wait_until(lambda: any(cache.glob("*/state.json")))
    job.kill()
    assert job.wait() == -signal.SIGKILL
    wait_until(lambda: not processes_in(job.pid))

    assert "Going on with" in prepare(sluice, settings).stdout
    prepare(sluice, settings | {"data.cache": "unbroken"})
    [resumed] = cache.iterdir()
    assert resumed.read_bytes() == (sluice.folder / "unbroken" / resumed.name).read_bytes()
