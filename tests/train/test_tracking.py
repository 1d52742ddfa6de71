"""track.to, with the real clients against servers on this machine."""

import contextlib
import json
import os
import queue
import shutil
import signal
import socket
import threading
from pathlib import Path

import pytest
from tracker_servers import Server, WandbStandIn, mlflow_server

from harness import read_until
from oracle import LLAMA
from sluice._tracking import follower
from sluice._tracking.journal import Journal
from sluice._tracking.ledger import Ledger

SECRET = "open-sesame"
PATIENCE = 60  # seconds; only a test that fails waits so long


@pytest.fixture(scope="module", autouse=True)
def private_clients(tmp_path_factory):
    """Keeps the clients from their makers' hosts, and from the user's accounts."""
    home = tmp_path_factory.mktemp("clients")
    with pytest.MonkeyPatch.context() as patch, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for name in list(os.environ):
            if name.startswith(("WANDB_", "MLFLOW_")):
                patch.delenv(name)
        own = {f"WANDB_{it}_DIR": home for it in ("CACHE", "CONFIG", "DATA")}
        for name, value in own.items() | {
            ("MLFLOW_DISABLE_TELEMETRY", "true"),
            ("WANDB_ERROR_REPORTING", "false"),
            ("WANDB_BASE_URL", f"http://127.0.0.1:{closed.getsockname()[1]}"),
            ("WANDB_API_KEY", "k" * 40),
            ("NETRC", home / "netrc"),
        }:
            patch.setenv(name, str(value))
        yield


@pytest.fixture(scope="module")
def shared_mlflow(tmp_path_factory):
    with mlflow_server(tmp_path_factory.mktemp("mlflow")) as server:
        yield server


@pytest.fixture
def mlflow(shared_mlflow, monkeypatch):
    from mlflow import MlflowClient

    monkeypatch.setenv("MLFLOW_TRACKING_URI", shared_mlflow.address)
    shared_mlflow.state = "up"
    shared_mlflow.client = MlflowClient(shared_mlflow.address)
    return shared_mlflow


@pytest.fixture
def wandb(monkeypatch):
    with contextlib.closing(Server(WandbStandIn())) as server:
        monkeypatch.setenv("WANDB_BASE_URL", server.address)
        yield server


def tracked(sluice, *trackers):
    settings = {"model.path": sluice.bare_model(LLAMA), "data.train": "random"}
    settings |= {"data.sequence_length": 8, "train.steps": 4, "train.global_batch": 2}
    return sluice.with_output(settings | {"data.eval": "random", "track.to": trackers})


def run_id(output, tracker):
    return (output / "tracking" / tracker).read_text().split()[0]


def history(mlflow, output, name):
    points = mlflow.client.get_metric_history(run_id(output, "mlflow"), name)
    return [(it.step, it.value) for it in sorted(points, key=lambda it: (it.step, it.timestamp))]


def write_steps(output, losses, **more):
    lines = [{"event": "step", "step": at + 1, "loss": it} | more for at, it in enumerate(losses)]
    with (output / "metrics.jsonl").open("a") as file:
        file.writelines(json.dumps(line) + "\n" for line in lines)


@pytest.fixture
def output(tmp_path):
    (tmp_path / "config.json").write_text('{"optimizer": {"lr": 0.1}}')
    (tmp_path / "metrics.jsonl").touch()
    return tmp_path


def test_the_journal_gives_whole_lines_only_and_follows_a_move(output):
    journal = Journal(output)
    line = b'{"event": "eval", "step": 0, "loss": 2, "kl": null, "data": "x", "by": {"a": true}}\n'
    with (output / "metrics.jsonl").open("ab", buffering=0) as file:
        file.write(b'damaged\n{"event": "sample", "step": 0, "prompt": "private"}\n' + line[:9])
        assert journal.next_event() is None
        file.write(line[9:])
    assert journal.next_event().scalars == {"eval/loss": 2, "by/a": 1}

    assert journal.result() == {"status": "failed"}
    moved = output.rename(output.with_name(output.name + "-moved"))
    (moved / "summary.json").write_text(json.dumps({"status": "stopped", "error": SECRET}))
    assert journal.result() == {"status": "stopped"}


def test_secrets_are_kept_out_of_the_settings(output):
    rewards = [{"command": ["judge", "--key", SECRET]}, {"url": f"https://me:{SECRET}@a.test/b"}]
    data = {"template_args": {"api_key": SECRET, "eos_token": "</s>"}}
    (output / "config.json").write_text(json.dumps({"reward": rewards, "data": data}))
    assert Journal(output).settings() == {
        "reward": [{"command": ["judge", "(hidden)"]}, {"url": "https://(hidden)@a.test/b"}],
        "data": {"template_args": {"api_key": "(hidden)", "eos_token": "</s>"}},
    }


def test_the_ledger_outlasts_a_torn_write_but_not_a_new_start(tmp_path):
    path = tmp_path / "ledger"
    path.write_text("id\nstep 1\nstep 2")
    Ledger(path, resumes=True).add(["step 3"])
    assert path.read_text() == "id\nstep 1\nstep 3\n"
    assert Ledger(path, resumes=False).run_id is None


def test_a_missing_client_is_refused_with_the_remedy(sluice, monkeypatch):
    (sluice.folder / "sitecustomize.py").write_text("import sys; sys.modules['wandb'] = None")
    monkeypatch.setenv("PYTHONPATH", str(sluice.folder))
    assert "pip install 'sluice[wandb]'" in sluice.refusal(tracked(sluice, "mlflow", "wandb"))


@pytest.mark.long
def test_both_trackers_get_one_run_over_two_jobs(sluice, mlflow, wandb):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    settings = tracked(sluice, "wandb", "mlflow") | {"track.project": "canals"}
    first = sluice.train(settings | {"train.stop_after": 2})
    own = run_id(first.output, "mlflow")
    assert f"/runs/{own}" in first.done.stdout
    assert mlflow.client.get_run(own).data.tags["sluice.status"] == "stopped"
    run = sluice.train(settings)
    assert "W&B" not in run.done.stderr
    assert "MLflow" not in run.done.stderr

    names = set(EventAccumulator(str(run.output / "tensorboard")).Reload().Tags()["scalars"])
    losses = list(enumerate(run.series("loss"), start=1))
    (found,) = mlflow.client.search_runs(
        mlflow.client.get_experiment_by_name("canals").experiment_id
    )
    assert (found.info.run_name, found.info.status) == (run.output.name, "FINISHED")
    assert set(found.data.metrics) == names
    assert history(mlflow, run.output, "train/loss") == losses
    assert found.data.params["train.stop_after"] == "2"
    assert found.data.tags["resumed.train.stop_after"] == "null"

    (rows,) = wandb.application.rows.values()
    assert {name for row in rows for name in row if "/" in name} == names
    assert [(it["step"], it["train/loss"]) for it in rows if "train/loss" in it] == losses
    assert list(wandb.application.exit_codes.values()) == [0]
    assert any("global_batch" in it for it in wandb.application.uploads)


@pytest.mark.long
def test_mlflow_catches_up_and_keeps_a_repeated_step_once(output, mlflow, monkeypatch):
    monkeypatch.setattr(follower, "SHORTEST_PAUSE", 0.01)
    ended, news = threading.Event(), queue.Queue()
    sources = {"/data/a.jsonl": 1, "hf:a/b@train[:5%]": 2, "hf:a/b@train[:5_]": 3}
    write_steps(output, [3, 2, 1], source_tokens=sources)
    mlflow.state = "down"
    first = follower.Follower("mlflow", "sluice", "run", output, resumes=False)
    job = threading.Thread(target=first.follow, args=(ended, news.put), daemon=True)
    job.start()
    assert all(mlflow.refusals.acquire(timeout=PATIENCE) for _ in range(3))
    mlflow.state = "up"
    assert [next(iter(news.get(timeout=PATIENCE))) for _ in range(2)] == ["warning", "info"]
    ended.set()
    job.join()
    found = mlflow.client.get_run(run_id(output, "mlflow"))
    assert found.info.status == "FAILED"  # there is no summary
    assert sorted(it for name, it in found.data.metrics.items() if "source" in name) == [1, 2, 3]

    # As a resume from step 1 leaves it, if step 3 then comes out differently.
    (output / "metrics.jsonl").write_text("")
    write_steps(output, [3, 2, 1.5, 0.5])
    follower.Follower("mlflow", "sluice", "run", output, resumes=True).follow(ended, news.put)
    assert history(mlflow, output, "train/loss") == [(1, 3), (2, 2), (3, 1), (3, 1.5), (4, 0.5)]

    mlflow.client.delete_run(found.info.run_id)
    follower.Follower("mlflow", "sluice", "run", output, resumes=True).follow(ended, news.put)
    assert history(mlflow, output, "train/loss") == [(1, 3), (2, 2), (3, 1.5), (4, 0.5)]


@pytest.mark.long
def test_a_hung_tracker_holds_up_nothing_and_the_next_job_makes_up_for_it(
    sluice, mlflow, wandb, monkeypatch
):
    settings = tracked(sluice, "wandb", "mlflow")
    wandb.state = "hung"
    with monkeypatch.context() as patch:
        patch.setenv("WANDB_INIT_TIMEOUT", "1")
        first = sluice.train(settings)
    assert "lacks part of this run" in first.done.stderr
    assert history(mlflow, first.output, "train/loss") == list(enumerate(first.series("loss"), 1))

    wandb.state = "up"
    run = sluice.train(settings | {"track.to": "wandb"})
    assert "has finished already" in run.done.stdout
    (rows,) = wandb.application.rows.values()
    assert [it["train/loss"] for it in rows if "train/loss" in it] == run.series("loss")


@pytest.mark.long
def test_training_outlives_a_tracker_that_is_killed(sluice, wandb):
    settings = tracked(sluice, "wandb") | {"train.steps": 10**6}
    with sluice.start(settings) as job:
        read_until(job, "W&B: ")
        threads = Path(f"/proc/{job.pid}/task").iterdir()
        children = [it for thread in threads for it in (thread / "children").read_text().split()]
        (tracker,) = [
            it for it in children if b"\0track\0" in Path(f"/proc/{it}/cmdline").read_bytes()
        ]
        os.kill(int(tracker), signal.SIGKILL)
        assert "on signal 9" in read_until(job, "warning: ")
        read_until(job, "step ")


@pytest.mark.long
def test_with_no_servers_both_keep_the_run_on_disk(sluice, shared_mlflow, monkeypatch):
    from mlflow import MlflowClient

    shutil.copy(shared_mlflow.database, sluice.folder)  # making its tables would take seconds
    monkeypatch.setenv("WANDB_MODE", "offline")
    run = sluice.train(tracked(sluice, "wandb", "mlflow"))
    store = f"sqlite:///{sluice.folder}/mlflow.db"
    assert store in run.done.stdout
    found = MlflowClient(store).get_run(run_id(run.output, "mlflow"))
    assert found.data.metrics["train/loss"] == run.series("loss")[-1]

    (log,) = run.output.glob("wandb/offline-run-*/*.wandb")
    assert f"wandb sync {log.parent}" in run.done.stdout
    assert all(str(loss).encode() in log.read_bytes() for loss in run.series("loss"))
