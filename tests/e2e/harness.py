"""Runs the `sluice` program as a user would, and reads what it leaves."""

import contextlib
import json
import os
import random
import subprocess
import tempfile
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

CHECKOUT = Path(__file__).resolve().parents[2]
PROGRAM = Path(os.environ.get("SLUICE_BINARY", CHECKOUT / "build/bin/sluice"))
MPIRUN = CHECKOUT / "scripts/mpirun.sh"
OFFLOADED = {f"memory.{role}": "host" for role in ("weights", "gradients", "optimizer")}
PHRASES = [
    ["The keeper", "A barge", "Her brother's crew", "Nobody", "The old miller", "Every pilot"],
    ["opened", "waited beside", "painted", "didn't mend", "measured", "drifted past"],
    ["the upper gate", "a narrow weir", "12 wooden locks", "the canal's wall", "two culverts"],
    ["at dawn", "in 1874", "before the flood", "(as usual)", "while it rained", "for 3.5 hours"],
]
ENDINGS = [". ", ". ", "! ", "? ", ".\n", ".\n\n"]


@dataclass
class Run:
    output: Path
    done: subprocess.CompletedProcess

    def events(self, kind):
        lines = (self.output / "metrics.jsonl").read_text().splitlines()
        return [event for event in map(json.loads, lines) if event["event"] == kind]

    def series(self, key):
        return [event[key] for event in self.events("step")]

    @property
    def summary(self):
        return json.loads((self.output / "summary.json").read_text())

    @property
    def checkpoints(self):
        return sorted(path.name for path in (self.output / "checkpoints").iterdir())

    @property
    def weights(self):
        return weights_in(self.output / "model")


class Sluice:
    """Settings are dotted keys. Each run gets a new output folder unless it names one."""

    def __init__(self, folder, relays=None):
        self.folder = folder
        self.relays = relays
        self.config = folder / "empty.json"
        self.config.write_text("{}")
        self.numbers = count()
        # For data that many tests use, so that Python starts only once to tokenize it.
        self.shared_cache = {"data.cache": folder.parent / "tokens"}

    def command(self, name, settings, ranks=None, flags=()):
        launcher = [MPIRUN, "-n", ranks] if ranks else []
        defaults = {"train.device": "cpu", "data.cache": self.folder / "cache"}
        overrides = [
            f"{key}={value if isinstance(value, str | Path) else json.dumps(value)}"
            for key, value in (defaults | settings).items()
        ]
        return list(map(str, [*launcher, PROGRAM, name, self.config, *overrides, *flags]))

    def environment(self, extra=None):
        # mpiruns that start together race to make their folders in a shared TMPDIR.
        scratch = tempfile.mkdtemp(dir=self.folder, prefix="t")
        # OpenMP's threads spin, which crawls when tests share the cores.
        own = {"TMPDIR": scratch, "SLUICE_TEST_SHARE_GPU": "1", "OMP_NUM_THREADS": "1"}
        # Open MPI would choose this too, after a third of a second of looking for other networks.
        own["OMPI_MCA_pml"] = "ob1"
        return os.environ | own | (extra or {})

    def call(self, command, environment=None, timeout=300, **options):
        # A prefix or an option may set limits, which a warm start would not get.
        if self.relays and not options and Path(command[0]) in (PROGRAM, MPIRUN):
            command = [self.relays / "sluice" if Path(it) == PROGRAM else it for it in command]
            environment = {"SLUICE_PYTHON": str(self.relays / "python")} | (environment or {})
        return subprocess.run(
            command,
            cwd=self.folder,
            env=self.environment(environment),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=timeout,
            **options,
        )

    def with_output(self, settings):
        return {"output": self.folder / f"run-{next(self.numbers)}"} | settings

    def train(self, settings, ranks=None, chaos=None, status=0, prefix=(), **options):
        settings = self.with_output(settings)
        environment = {} if chaos is None else {"SLUICE_TEST_CHAOS": str(chaos)}
        command = [*prefix, *self.command("train", settings, ranks)]
        done = self.call(command, environment, **options)
        assert done.returncode == status, done.stdout + done.stderr
        return Run(Path(settings["output"]), done)

    def start(self, settings, ranks=None):
        return self.launch(self.command("train", settings, ranks))

    @contextlib.contextmanager
    def launch(self, command, **options):
        """A running job, whose lines can be read as they come. It does not outlive the test."""
        with subprocess.Popen(
            ["env", "--default-signal", *command],  # whatever pytest was started with
            cwd=self.folder,
            env=self.environment({"SLUICE_BINARY": str(PROGRAM)}),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            **options,
        ) as job:
            try:
                yield job
            finally:
                job.kill()

    def tool(self, *arguments, status=0):
        done = self.call([PROGRAM, *map(str, arguments)])
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    def refusal(self, settings, ranks=None):
        """The one message of a run that is refused, having changed nothing."""
        settings = self.with_output(settings)
        before = contents(Path(settings["output"]))
        run = self.train(settings, ranks, status=2)
        assert contents(run.output) == before
        assert run.done.stderr.count("error: ") == 1, run.done.stderr
        return run.done.stderr

    def plan(self, settings, *flags):
        done = self.call(self.command("plan", settings, flags=["--json", *flags]))
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def generate(self, model, prompts, *arguments, ranks=None, status=0):
        """`prompts` are texts, records or lists of ids. Returns the finished process."""
        lines = [{"input_ids": it} if isinstance(it, list) else it for it in prompts]
        path = self.records(lines, "prompts.jsonl")["data.train"]
        launcher = [MPIRUN, "-n", ranks] if ranks else []
        command = [*launcher, PROGRAM, "generate", model, "train.device=cpu", *arguments]
        done = self.call(list(map(str, [*command, "--prompts", path])))
        assert done.returncode == status, done.stdout + done.stderr
        return done

    def records(self, records, name="records.jsonl"):
        """The settings that train on `records`, one a row, in order."""
        path = self.folder / name
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
        return {"data.train": path, "data.shuffle": False, "data.pack": False}

    def prose(self, sentences):
        """A file of made-up sentences, which are the same each time."""
        generator = random.Random(0)
        path = self.folder / "prose.txt"
        with path.open("w") as file:
            for _ in range(sentences):
                file.write(" ".join(map(generator.choice, PHRASES)) + generator.choice(ENDINGS))
        return path

    def bare_model(self, config, name="model.json"):
        path = self.folder / name
        path.write_text(json.dumps(config))
        return path


def weights_in(folder):
    files = sorted(folder.glob("*.safetensors"))
    assert files
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def read_until(process, start):
    passed = ""
    for line in process.stdout:
        if line.startswith(start):
            return line
        passed += line
    pytest.fail(f"the job ended before printing {start!r}:\n{passed}")


def contents(folder):
    """Every visible file's bytes; None if there is no such folder."""
    if not folder.exists():
        return None
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def completions(done, key="ids"):
    return [json.loads(line)[key] for line in done.stdout.split("\n")[:-1]]


def random_records(lengths, vocabulary, seed=0):
    """Every third record has labels, with a prompt that is not trained."""
    generator = random.Random(seed)
    records = []
    for index, length in enumerate(lengths):
        ids = [generator.randrange(vocabulary) for _ in range(length)]
        records.append({"input_ids": ids})
        if index % 3 == 2:
            records[-1]["labels"] = [-100] * (length // 2) + ids[length // 2 :]
    return records


def assert_same_bits(run, reference):
    of_the_machine = {"seconds", "tokens_per_second", "mfu", "collective_bytes", "wait_seconds"}
    for key in reference.events("step")[0].keys() - of_the_machine:
        assert run.series(key) == reference.series(key), key
    assert run.events("eval") == reference.events("eval")
    torch.testing.assert_close(run.weights, reference.weights, rtol=0, atol=0)


def saved_state(checkpoint):
    """Reads a checkpoint as docs/formats.md describes it, with none of Sluice's code."""
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    names = [file["name"] for file in manifest["files"]]
    files = [load_file(checkpoint / name) for name in names if name.startswith("rank-")]
    return {
        (parameter["name"], part): torch.cat(
            [
                files[file][f"{parameter['unit']}/{part}"][first : first + count]
                for file, first, count in parameter["ranges"]
            ]
        ).view(parameter["shape"])
        for parameter in manifest["parameters"]
        for part in ("master", "first_moment", "second_moment")
    }
