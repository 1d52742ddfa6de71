"""Reward functions get what TRL would give them, and their faults cost no work."""

import html
import json
import textwrap

import pyarrow
import pytest
from pyarrow import parquet

from harness import assert_same_bits
from objectives import grpo_settings

# It writes down each call's arguments.
SPY = """
    import json, os
    calls = 0

    def reward(trainer_state, log_metric, log_extra, **arguments):
        global calls
        calls += 1
        arguments |= {"step": trainer_state.global_step, "steps": trainer_state.max_steps}
        arguments |= {"calls": calls, "secret": os.environ.get("HF_TOKEN")}
        with open("calls.jsonl", "a") as file:
            print(json.dumps(arguments), file=file)
        log_metric("seven", 7)
        log_extra("note", ["<script>alert(1)</script>"] * len(arguments["prompts"]))
        return [len(set(ids)) for ids in arguments["completion_ids"]]
"""
ASKING = [{"role": "system", "content": "s"}, {"role": "user", "content": "q"}]


def with_function(sluice, source, name="reward"):
    (sluice.folder / "mine.py").write_text(textwrap.dedent(source))
    return grpo_settings(sluice) | {"objective.reward": {"function": f"mine.py:{name}"}}


def lines_of(path):
    return list(map(json.loads, path.read_text().splitlines()))


def test_a_function_gets_messages_and_every_column_and_lives_for_the_run(sluice):
    records = [{"prompt": ASKING, "answer": 5, "tests": [{"in": "é"}]}, {"prompt": "p", "id": 2}]
    settings = with_function(sluice, SPY) | sluice.records(records)
    settings |= {"train.global_batch": 4, "train.steps": 3, "objective.log_completions": 2}
    run = sluice.train(settings, prefix=["env", "HF_TOKEN=x"])
    chat, text, _ = calls = lines_of(sluice.folder / "calls.jsonl")
    assert [(it["calls"], it["step"], it["steps"]) for it in calls] == [
        (done + 1, done, 3) for done in range(3)
    ]
    assert chat["secret"] is None

    def column(name):
        return [it[name][3] for it in (chat, text)]

    assert column("prompts") == [ASKING, "p"]
    assert (column("answer"), column("id")) == ([5, None], [None, 2])
    assert column("tests") == [[{"in": "é"}], None]
    said, written = (bytes(ids).decode() for ids in column("completion_ids"))
    assert column("completions") == [[{"role": "assistant", "content": said}], written]

    assert run.series("rewards/reward") == run.series("reward")
    assert run.series("logged/seven") == [7] * 3
    logged = lines_of(run.output / "completions.jsonl")
    assert [it["step"] for it in logged] == [1, 1, 2, 2, 3, 3]
    assert [it["completion"] for it in logged[2:4]] == text["completions"][:2]
    assert logged[0]["extra"] == {"note": "<script>alert(1)</script>"}


@pytest.mark.long
def test_a_chat_in_parquet_loses_its_answer_and_keeps_its_columns(sluice):
    whole = [*ASKING, {"role": "assistant", "content": "42"}]
    level = [{"at": 1.5, "name": None}]
    file = sluice.folder / "chats.parquet"
    parquet.write_table(pyarrow.Table.from_pylist([{"messages": whole, "level": level}] * 2), file)
    sluice.train(with_function(sluice, SPY) | {"data.train": file})
    call = lines_of(sluice.folder / "calls.jsonl")[0]
    seen = [call[name][0] for name in ("prompts", "messages", "answer", "level")]
    assert seen == [ASKING, whole, "42", level]


@pytest.mark.long
def test_whole_groups_are_rewarded_while_others_decode(sluice):
    settings = with_function(sluice, SPY) | {"train.global_batch": 24, "train.steps": 1}
    sluice.train(settings | {"objective.max_new_tokens": 40, "objective.stop_tokens": list(b".ab")})
    calls = lines_of(sluice.folder / "calls.jsonl")
    assert 1 < len(calls) <= 3
    assert all(call["prompts"].count(it) == 4 for call in calls for it in call["prompts"])
    longest = [max(map(len, call["completion_ids"])) for call in calls]
    assert longest == sorted(set(longest))


@pytest.mark.long
def test_rewards_of_every_kind_add_up_and_the_report_shows_them(sluice):
    source = "def two(completions): return [2] * len(completions)"
    records = [{"question": "<b>right</b>", "Answer": "77"}]
    settings = with_function(sluice, source) | sluice.records(records)
    settings["objective.reward"] = [
        "number",
        {"function": "exact", "weight": 10},
        {"function": "mine.py:two", "weight": 100},
        {"function": "mine:two", "weight": -0.25},
        {"command": ["sed", "s/.*/3/"], "weight": 1000, "name": "three"},
    ]
    settings["objective.suppress_tokens"] = [it for it in range(256) if chr(it) != "7"]
    run = sluice.train(settings | {"objective.max_new_tokens": 2, "train.global_batch": 4})
    assert run.series("reward") == [3210.5]
    parts = {"number": 1, "exact": 1, "two": 2, "two_2": 2, "three": 3}
    assert {name: run.series(f"rewards/{name}")[0] for name in parts} == parts

    sluice.tool("report", run.output)
    page = (run.output / "report.html").read_text()
    assert "Reward: three" in page
    assert "<b>right" in html.unescape(page)
    assert "<b>" not in page


@pytest.mark.long_except("*solution*")
@pytest.mark.parametrize(
    ("source", "function", "words"),
    [
        ("", "other.py:reward", 'other.py", which is no file'),
        ("def rewards(): pass", "mine.py:reward", "has no function 'reward'"),
        ("import nothing_here", "mine.py:reward", 'mine.py", line 1'),
        ("def reward(:", "mine.py:reward", "SyntaxError"),
        ("def reward(solution): pass", "mine.py:reward", "takes 'solution', which is no column"),
        ("", "reward", "FILE.py:NAME"),
    ],
    ids=["file", "name", "import", "syntax", "solution", "spelling"],
)
def test_a_function_that_cannot_work_is_found_before_anything_is_done(
    sluice, source, function, words
):
    settings = with_function(sluice, source) | {"objective.reward": {"function": function}}
    assert words in sluice.refusal(settings)


@pytest.mark.long
@pytest.mark.parametrize(
    ("mishap", "words", "ranks"),
    [
        ("1 / 0", "ZeroDivisionError", 2),
        ("time.sleep(200)", "have not returned after 3 s", None),
        ("os._exit(4)", "with status 4", None),
    ],
    ids=["raises", "hangs", "dies"],
)
def test_a_function_that_fails_costs_no_step(sluice, mishap, words, ranks):
    source = f"""
        import os, time
        def reward(completions, trainer_state):
            if trainer_state.global_step == 2 and os.path.exists("armed"):
                {mishap}
            return [text.count("a") for text in completions]
    """
    settings = with_function(sluice, source)
    settings["objective.reward_timeout"] = "3s" if "sleep" in mishap else "1m"
    broken = sluice.with_output(settings)
    (sluice.folder / "armed").touch()
    run = sluice.train(broken, ranks, status=1)
    assert words in run.summary["error"]
    assert run.checkpoints == ["step-2"]
    if ranks:
        (sluice.folder / "armed").unlink()
        unbroken = sluice.train(settings, ranks)
        assert_same_bits(sluice.train(broken, ranks), unbroken)
        logs = [lines_of(it.output / "completions.jsonl") for it in (run, unbroken)]
        assert logs[0] == logs[1]


@pytest.mark.long
def test_a_stop_signal_to_every_process_changes_no_reward(sluice):
    source = """
        import multiprocessing, os, signal, subprocess
        log, trainer = open("unflushed", "w"), os.getppid()

        def work(step):
            if step == 1 and not os.path.exists("signalled"):
                open("signalled", "w").close()
                os.kill(trainer, signal.SIGTERM)
                os.killpg(0, signal.SIGTERM)

        def reward(completions, trainer_state):
            test = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
            with multiprocessing.Pool(1) as pool:
                pool.apply(work, [trainer_state.global_step])
            test.stdin.close()
            print("printed")
            log.write("written")
            return [test.wait() == 0] * len(completions)
    """
    settings = with_function(sluice, source) | {"train.global_batch": 4}
    run = sluice.train(settings, status=75, prefix=["env", "-u", "PYTHONUNBUFFERED"])
    assert (run.series("reward"), run.checkpoints) == ([1, 1], ["step-2"])
    assert run.done.stderr.count("printed") == 2
    assert (sluice.folder / "unflushed").read_text() == "written" * 2


@pytest.mark.long
def test_a_held_out_prompt_is_not_trained_under_another_id(sluice):
    def records(*prompts, name):
        return sluice.records([{"prompt": it, "id": name + it} for it in prompts], name)

    settings = with_function(sluice, SPY) | records("a", "b", "c", name="train.jsonl")
    run = sluice.train(settings | {"data.eval": records("b", name="eval.jsonl")["data.train"]})
    assert {it["prompt"] for it in lines_of(run.output / "completions.jsonl")} == {"a", "c"}
    assert run.events("eval")[0]["logged/seven"] == 7


@pytest.mark.long
def test_a_resume_drops_only_the_completions_of_steps_that_it_takes_again(sluice):
    settings = sluice.with_output(grpo_settings(sluice) | {"objective.log_completions": 1})
    log = sluice.train(settings | {"train.stop_after": 1}).output / "completions.jsonl"
    first = log.read_text()
    log.write_text(first + 'my note\n{"step": 2}\n{"step": 3, "tor')
    sluice.train(settings)
    assert log.read_text().startswith(first + "my note\n")
    assert [json.loads(it)["step"] for it in log.read_text().splitlines()[2:]] == [2, 3]
