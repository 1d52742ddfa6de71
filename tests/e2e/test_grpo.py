"""GRPO trains as plain PyTorch does on the same completions."""

import json
import os
import re
import signal
import statistics

import peft
import pytest
import torch

import oracle
from harness import OFFLOADED, assert_same_bits, completions, read_until
from objectives import (
    MODEL,
    PROMPTS,
    Grpo,
    assert_same_figures,
    grpo_settings,
    logged_rollouts,
    python_reward,
)

REPEATED = {"objective.updates_per_rollout": 2, "objective.clip_eps": 0.05}
MIXUP = {"objective.mixup_alpha": 0.4, "objective.mixup_every": 2}


@pytest.mark.long_except("clipped")
@pytest.mark.parametrize(
    ("changes", "ranks"),
    [
        ({"schedule.warmup_steps": 0}, None),
        (REPEATED | {"objective.beta": 0.5, "train.micro_batch": 2} | OFFLOADED, 3),
        (REPEATED | {"objective.beta": 0, "train.sequence_parallel": 2}, 2),
        (REPEATED | MIXUP, None),
    ],
    ids=["plain", "clipped", "no-reference", "mixup"],
)
def test_steps_match_pytorch(sluice, changes, ranks):
    settings = grpo_settings(sluice) | changes
    run = sluice.train(settings, ranks)
    method = Grpo(oracle.load_model(settings["model.path"]), settings)
    oracle.assert_matches(run, method.train(logged_rollouts(sluice)))
    assert_same_figures(run, method)
    assert (run.series("ratio")[0], run.series("kl")[0]) == (1, 0)
    assert 0 < statistics.mean(run.series("truncated")) < 1
    assert (max(run.series("clipped")) > 0) == ("objective.clip_eps" in changes)


@pytest.mark.long
def test_lora_matches_peft_and_holds_no_second_model(sluice):
    settings = grpo_settings(sluice) | REPEATED | {"lora.rank": 3, "objective.beta": 0.5}
    start = sluice.train(settings | {"optimizer.lr": 0, "train.steps": 1})
    logged_rollouts(sluice)
    base = oracle.load_model(settings["model.path"])
    model = peft.PeftModel.from_pretrained(base, start.output / "model", is_trainable=True)
    run = sluice.train(settings | OFFLOADED, ranks=2)
    method = Grpo(model, settings)
    oracle.assert_same_steps(run, method.train(logged_rollouts(sluice)))
    assert_same_figures(run, method)
    expected = peft.get_peft_model_state_dict(model)
    torch.testing.assert_close(run.weights, expected, rtol=0, atol=2e-5)
    assert not re.search(r"^ +reference ", run.done.stdout, re.MULTILINE)


@pytest.mark.long
def test_the_reward_rises(sluice):
    settings = grpo_settings(sluice) | {"train.steps": 30, "train.global_batch": 24}
    settings |= {"optimizer.lr": 5e-3, "data.eval": settings["data.train"], "train.eval_every": 29}
    run = sluice.train(settings)
    assert run.series("reward")[0] < 0.3
    assert min(run.series("reward")[-5:]) > 0.8
    assert run.events("eval")[-1]["reward"] > 0.8


@pytest.mark.long
@pytest.mark.parametrize(
    "changes",
    [{"train.precision": "bf16"}, MIXUP, {"lora.rank": 3}],
    ids=["plain", "mixup", "lora"],
)
def test_resuming_and_offloading_keep_the_bits(sluice, changes):
    settings = grpo_settings(sluice) | REPEATED | changes | {"train.epochs": 2}
    unbroken = sluice.train(settings)
    on_disk = dict.fromkeys(OFFLOADED, "nvme") | {"memory.nvme_paths": sluice.folder / "swap"}
    broken = sluice.with_output(settings)
    sluice.train(broken | {"train.stop_after": 3})  # within a rollout
    sluice.train(broken | on_disk | {"train.stop_after": 8}, chaos=1)
    assert_same_bits(sluice.train(broken | OFFLOADED, chaos=2), unbroken)
    assert unbroken.series("ratio")[::2] == [1] * 6


@pytest.mark.long
def test_automatic_rows_are_as_long_as_needed_also_after_a_change(sluice):
    settings = sluice.with_output(grpo_settings(sluice) | {"data.sequence_length": "auto"})
    longest = max(map(len, PROMPTS))
    first = sluice.train(settings | {"train.stop_after": 1})
    assert f"in rows of {longest + 9} " in first.done.stdout
    more = {"objective.max_new_tokens": 30, "checkpoint.allow_changes": "objective.max_new_tokens"}
    assert f"in rows of {longest + 30} " in sluice.train(settings | more).done.stdout


@pytest.mark.long
def test_gathered_weights_move_once_and_streamed_ones_for_every_token(sluice):
    settings = grpo_settings(
        sluice, MODEL | {"hidden_size": 384, "head_dim": 64, "num_hidden_layers": 24}
    )
    settings |= OFFLOADED | {"train.steps": 1, "objective.stop_tokens": []}

    def run_in(budget, tokens):
        changes = {"memory.device_budget": budget, "objective.max_new_tokens": tokens}
        return sluice.train(settings | changes, ranks=2)

    gathered = [run_in("1000MiB", tokens) for tokens in (2, 9)]
    assert gathered[0].series("collective_bytes") == gathered[1].series("collective_bytes")
    streamed = run_in("16MiB", 9)
    assert "streamed" in streamed.done.stdout
    assert streamed.summary["peak_bytes"]["device"] <= 16 * 2**20
    shard = 4 * streamed.summary["parameters"] / 2
    more = streamed.series("collective_bytes")[0] - gathered[1].series("collective_bytes")[0]
    assert more >= 8 * shard
    assert streamed.series("reward") == gathered[1].series("reward")


@pytest.mark.long_except("number-so*")
@pytest.mark.parametrize(
    ("reward", "answer"),
    [("exact", " 77\n"), ("number", "so #### 77.0"), ("number", "\\frac{154}{2}")],
)
def test_built_in_rewards_compare_with_the_answer(sluice, reward, answer):
    records = [{"question": "right", "answer": answer}, {"question": "wrong", "answer": "7"}]
    settings = grpo_settings(sluice) | sluice.records(records) | {"objective.reward": reward}
    settings["objective.suppress_tokens"] = [it for it in range(256) if chr(it) != "7"]
    run = sluice.train(settings | {"objective.max_new_tokens": 2, "train.global_batch": 4})
    assert (run.series("reward"), run.series("flat_groups")) == ([1, 0], [1, 1])


@pytest.mark.long
def test_prepare_shows_and_checks_the_answers(sluice):
    answers = [0.00001, ["Paris", "paris"], True, [{"role": "assistant", "content": "4"}]]
    settings = grpo_settings(sluice) | sluice.records(
        [{"prompt": "p", "answer": it} for it in answers]
    )
    done = sluice.call(sluice.command("prepare", settings, flags=["--show=9", "--json"]))
    assert completions(done, "answer") == ["0.00001", '["Paris", "paris"]', "true", "4"]
    done = sluice.call(sluice.command("prepare", settings | {"objective.reward": "number"}))
    assert done.returncode == 2
    assert re.search("line 2 of .* has no number in its answer", done.stderr)
    settings |= sluice.records([{"prompt": "p", "answer": "2 x 600\n#### $1,200"}])
    shown = sluice.command("prepare", settings | {"objective.reward": "number"}, flags=["--show=1"])
    assert "whose value is 1200" in sluice.call(shown).stdout


@pytest.mark.long
def test_the_number_reward_outlasts_a_stop_signal_to_the_whole_job(sluice):
    settings = grpo_settings(sluice) | sluice.records([{"prompt": "p", "answer": "1"}] * 2)
    settings = sluice.with_output(settings | {"objective.reward": "number", "train.steps": 10**6})
    with sluice.launch(sluice.command("train", settings), start_new_session=True) as job:
        read_until(job, "step")
        os.killpg(job.pid, signal.SIGINT)
        job.communicate(timeout=120)
    assert job.returncode == 75


@pytest.mark.long
def test_rewards_that_never_differ_get_one_warning(sluice):
    constant = python_reward("import sys\nfor _ in sys.stdin: print(0)")
    run = sluice.train(grpo_settings(sluice) | constant | {"train.steps": 7})
    assert run.done.stderr.count("they teach nothing") == 1


@pytest.mark.long
def test_a_stop_signal_that_ends_the_command_too_loses_nothing(sluice):
    script = """
import os, signal, sys
if not os.path.exists("signalled"):
    open("signalled", "w").close()
    for process in (os.getppid(), os.getpid()):
        os.kill(process, signal.SIGUSR1)
for _ in sys.stdin: print(1)
"""
    run = sluice.train(grpo_settings(sluice) | python_reward(script), status=75)
    assert run.checkpoints == [f"step-{len(run.series('reward'))}"]


def with_a_mishap_in_evaluation(sluice, mishap):
    """After step 0, its reward runs `mishap` on the first held-out batch if "armed" exists."""
    script = f"""
import glob, json, os, signal, sys
attempts = list(map(json.loads, sys.stdin))
has_begun = os.path.getsize(max(glob.glob("run-*/metrics.jsonl"))) > 0
if attempts[0]["prompt"] == "held 0" and os.path.exists("armed") and has_begun:
    {mishap}
for attempt in attempts: print(attempt["completion"].count("a"))
"""
    held_out = sluice.records([{"prompt": f"held {it}"} for it in range(9)], "eval.jsonl")
    settings = grpo_settings(sluice) | python_reward(script)
    return settings | {"train.steps": 4, "data.eval": held_out["data.train"]}


@pytest.mark.long
def test_a_command_that_fails_once_costs_no_step(sluice):
    script = """
import json, os, sys
calls = os.path.getsize("calls") if os.path.exists("calls") else 0
open("calls", "a").write(".")
if calls == 2: sys.exit(3)
for line in sys.stdin: print(json.loads(line)["completion"].count("a"))
"""
    settings = grpo_settings(sluice) | python_reward(script) | {"train.steps": 4}
    broken = sluice.with_output(settings)
    run = sluice.train(broken, status=1)
    assert run.checkpoints == ["step-2"]
    assert "step-2" in run.summary["error"]
    assert_same_bits(sluice.train(broken), sluice.train(settings))


def test_a_command_gets_no_token_or_key_unasked(sluice):
    secrets = ["HF_TOKEN", "WANDB_API_KEY", "AWS_SECRET_ACCESS_KEY", "PGPASSWORD", "JUDGE_KEY"]
    variables = [f"{name}=x" for name in [*secrets, "MAX_TOKENS", "TOKENIZERS_PARALLELISM"]]
    variables += ["DATABASE_URL=postgres://me:x@db/a", "JUDGE_URL=http://judge/a@b"]
    script = (
        "import os, sys\nprint(*os.environ, file=open('seen', 'w'))\nfor _ in sys.stdin: print(1)"
    )
    settings = grpo_settings(sluice) | python_reward(script) | {"train.steps": 1}
    sluice.train(settings | {"objective.reward_secrets": "JUDGE_KEY"}, prefix=["env", *variables])
    seen = set((sluice.folder / "seen").read_text().split())
    given = {variable.partition("=")[0] for variable in variables}
    assert seen & given == {"JUDGE_KEY", "JUDGE_URL", "MAX_TOKENS", "TOKENIZERS_PARALLELISM"}


@pytest.mark.long
def test_an_evaluation_that_fails_costs_no_step(sluice):
    settings = with_a_mishap_in_evaluation(sluice, "sys.exit(3)")
    unbroken = sluice.train(settings)
    (sluice.folder / "armed").touch()
    unsaved = sluice.train(settings | {"checkpoint.at_end": False}, status=1)
    torch.testing.assert_close(unsaved.weights, unbroken.weights, rtol=0, atol=0)

    settings = sluice.with_output(settings)
    assert sluice.train(settings, status=1).checkpoints == ["step-4"]
    (sluice.folder / "armed").unlink()
    assert_same_bits(sluice.train(settings), unbroken)


@pytest.mark.long
def test_an_evaluation_stops_for_a_signal_once_and_is_then_made_up(sluice):
    settings = with_a_mishap_in_evaluation(sluice, "os.kill(os.getppid(), signal.SIGUSR1)")
    settings |= {"train.eval_every": 2}
    unbroken = sluice.train(settings, ranks=2)
    (sluice.folder / "armed").touch()
    unsaved = sluice.train(settings | {"checkpoint.at_end": False, "train.eval_every": None})
    assert not list(unsaved.output.glob("checkpoints/*"))

    settings = sluice.with_output(settings)
    for step, evaluations in [(2, 1), (3, 2), (4, 2)]:
        run = sluice.train(settings, ranks=2, status=75)
        assert (run.checkpoints[-1], len(run.events("eval"))) == (f"step-{step}", evaluations)
    assert_same_bits(sluice.train(settings, ranks=2), unbroken)


@pytest.mark.long
def test_a_command_may_take_longer_than_a_stalled_rank(sluice):
    slow = python_reward("import sys, time\ntime.sleep(6)\nfor _ in sys.stdin: print(1)")
    run = sluice.train(grpo_settings(sluice) | slow | {"train.steps": 1, "train.timeout": "4s"})
    assert run.series("reward") == [1]


def test_a_commands_arguments_stay_text(sluice):
    words = "$(touch made); 'x'"
    script = f"import sys\nfor _ in sys.stdin: print(int(sys.argv[1] == {words!r}))"
    run = sluice.train(grpo_settings(sluice) | python_reward(script, words) | {"train.steps": 1})
    assert run.series("reward") == [1]
    assert not (sluice.folder / "made").exists()


@pytest.mark.long_except("raise*")
@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("import time; time.sleep(200)", "has not ended after 2 s"),
        ("print('NaN')", '"NaN" for completion 1; expected a finite number'),
        ("print(1e999)", "expected a finite number"),
        (f"print({json.dumps({'reward': 'good'})!r})", "expected a finite number"),
        ("print(1)", "1 rewards for 4 completions"),
        ("raise SystemExit(3)", "with status 3"),
    ],
)
def test_a_bad_reward_fails_the_run(sluice, script, words):
    settings = grpo_settings(sluice) | python_reward(script) | {"objective.reward_timeout": "2s"}
    run = sluice.train(settings, ranks=2, status=1)
    assert run.done.stderr.count(words) == 1, run.done.stderr
    assert words in run.summary["error"]


@pytest.mark.long
def test_bad_input_is_refused(sluice):
    settings = grpo_settings(sluice)
    for change, words in [
        ({"objective.reward": {"command": ["python3 reward.py"]}}, "with no shell"),
        ({"objective.reward": "number"}, "has no answer"),
        ({"train.global_batch": 6}, "a multiple of objective.group_size"),
        ({"objective.temperature": 0}, "would all be the same"),
        ({"objective.max_new_tokens": 64}, "leaves a prompt no room"),
        ({"objective.stop_tokens": 256}, "vocabulary of 256"),
    ]:
        assert words in sluice.refusal(settings | change)
