"""Starts the jobs that run cases_*.py on every rank, and programs that fail or are stopped."""

import json
import signal
import sys
import textwrap

import pytest

import oracle
from harness import CHECKOUT, Run, read_until
from oracle import LLAMA, resized

PYTEST = ["-m", "pytest", "-xq", "-p", "no:cacheprovider"]
PACKAGE = {"PYTHONPATH": str(CHECKOUT / "python")}


def python_on(launcher, ranks):
    if launcher == "torchrun":
        options = ["--standalone", "--local-addr=localhost", f"--nproc-per-node={ranks}"]
        return [sys.executable, "-m", "torch.distributed.run", *options]
    mpirun = [str(CHECKOUT / "scripts/mpirun.sh"), "-n", str(ranks)]
    return [*(mpirun if launcher else []), sys.executable]


@pytest.mark.long_except("shard-alone")
@pytest.mark.parametrize(
    ("cases", "launcher", "ranks", "selection"),
    [
        pytest.param("shard", None, 1, "", id="shard-alone"),
        pytest.param("shard", "mpirun", 3, "", id="shard-mpirun"),
        pytest.param("shard", "torchrun", 2, "awkward or resumed or export", id="shard-torchrun"),
        pytest.param("pretrained", None, 1, "", id="pretrained-alone"),
        pytest.param(
            "pretrained",
            "mpirun",
            3,
            "not (gemma4 or qwen or nemotron or checkpointed or reentrant)",
            id="pretrained-mpirun",
        ),
        pytest.param("model_types", None, 1, "", id="model_types"),
    ],
)
def test_every_rank_passes_the_cases(sluice, cases, launcher, ranks, selection):
    files = sorted(CHECKOUT.glob(f"tests/module/cases_{cases}*.py"))
    chaos = {"SLUICE_TEST_CHAOS": "1"} if cases == "shard" and launcher == "mpirun" else {}
    done = sluice.call(
        [*python_on(launcher, ranks), *PYTEST, *files, "-k", selection], chaos, timeout=900
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count(" passed") == ranks


def program(sluice, text):
    path = sluice.folder / "program.py"
    path.write_text("import sys, torch, sluice\n" + textwrap.dedent(text))
    return str(path)


@pytest.mark.long
@pytest.mark.parametrize("launcher", ["mpirun", "torchrun"])
@pytest.mark.parametrize(
    ("failure", "message"),
    [("1 / 0", "ZeroDivisionError"), ("sys.exit(0)", "the end of the program")],
)
def test_a_rank_that_fails_or_leaves_ends_the_job(sluice, launcher, failure, message):
    path = program(
        sluice,
        f"""
        model, optimizer = sluice.shard(torch.nn.Linear(2, 2), {{"train.device": "cpu"}})
        for step in range(3):
            if (sluice.rank(), step) == (1, 1):
                {failure}
            model(torch.ones(2)).sum().backward()
            optimizer.step()
        print("finished")
    """,
    )
    done = sluice.call([*python_on(launcher, 2), path], PACKAGE)
    assert done.returncode != 0
    assert message in done.stderr
    assert "finished" not in done.stdout


@pytest.mark.long
def test_the_programs_own_collectives_and_threads_work_beside_the_engine(sluice):
    path = program(
        sluice,
        """
        import threading, time
        torch.distributed.init_process_group("gloo")
        layers = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
        model, optimizer = sluice.shard(layers, {"train.device": "cpu"})
        loss = (model if sluice.rank() == 0 else model[0])(torch.ones(2)).sum()
        loss.backward()
        torch.distributed.all_reduce(loss.detach())

        # The first rank waits in the engine for the other, which waits for a thread of the first.
        if sluice.rank() == 0:
            threading.Timer(0.5, torch.distributed.barrier).start()
        else:
            torch.distributed.barrier()
        assert not optimizer.step().skipped
        open(f"stepped-{sluice.rank()}", "w").close()
        torch.distributed.destroy_process_group()
    """,
    )
    done = sluice.call([*python_on("torchrun", 2), path], PACKAGE)
    assert done.returncode == 0, done.stderr
    assert len(list(sluice.folder.glob("stepped-*"))) == 2


@pytest.mark.long
def test_from_pretrained_never_holds_the_model_whole(sluice):
    sizes = {"hidden_size": 768, "intermediate_size": 1024, "num_hidden_layers": 12}
    model = oracle.new_model(resized(oracle.MIXTURES["mixtral"], **sizes, num_local_experts=4))
    model.save_pretrained(sluice.folder / "model")
    path = program(
        sluice,
        """
        import re, transformers
        def peak():
            return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
        transformers.MixtralForCausalLM, sluice.from_pretrained
        before = peak()
        settings = {"train.device": "cpu", "memory": {"weights": "nvme", "nvme_paths": "swap"}}
        sluice.from_pretrained("model", settings, prepare=lambda it: it.requires_grad_(False))
        print(peak() - before)
    """,
    )
    # Or glibc would keep freed tensors for later, in each thread's arena.
    frugal = {"GLIBC_TUNABLES": "glibc.malloc.mmap_threshold=131072"}
    done = sluice.call([sys.executable, path], PACKAGE | frugal)
    assert int(done.stdout) < 0.5 * 4 * model.num_parameters(), done.stderr


@pytest.mark.long
def test_train_takes_a_reward_function_and_saves_on_ctrl_c(sluice):
    settings = {
        "model.path": sluice.bare_model(resized(LLAMA, vocab_size=256)),
        "model.tokenizer": "bytes",
    }
    settings |= sluice.records([{"prompt": f"Say {it}", "answer": str(it)} for it in range(4)])
    settings |= {
        "objective": {"type": "grpo", "group_size": 2, "max_new_tokens": 3},
        "output": "run",
    }
    settings |= {
        "train": {"device": "cpu", "global_batch": 4, "steps": 10**6},
        "data.cache": "cache",
    }
    path = program(
        sluice,
        f"""
        def reward(completions, answer, **others):
            return [int(it) + 10 for it in answer]
        sluice.train("empty.json", {json.loads(json.dumps(settings, default=str))}, reward=reward)
        print("went on")
    """,
    )
    with sluice.launch(["env", f"PYTHONPATH={PACKAGE['PYTHONPATH']}", sys.executable, path]) as job:
        for _ in range(2):
            read_until(job, "step")
        job.send_signal(signal.SIGINT)
        rest = job.communicate(timeout=60)[0]
    assert "KeyboardInterrupt" in rest
    assert "went on" not in rest
    run = Run(sluice.folder / "run", None)
    assert run.series("reward")[:2] == [10.5, 12.5]
    assert run.checkpoints == [f"step-{run.summary['step']}"]
