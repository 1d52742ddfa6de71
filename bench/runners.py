"""Runs one program on one workload, and returns what it measured."""

import json
import mmap
import os
import random
import re
import shutil
import signal
import statistics
import string
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from chats import write_chats
from workloads import ChatPeer, Generation, Peer, Rollouts, Saving

CHECKOUT = Path(__file__).resolve().parents[1]
# The first step warms everything up, and the second is the first to follow an update.
WARM_UP_STEPS = 2

Result = dict[str, Any]

# For loss curves: 19 million parameters, and a token for each byte.
SMALL_LLAMA: Result = {
    "hidden_size": 512,
    "intermediate_size": 1536,
    "num_hidden_layers": 6,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "vocab_size": 256,
}


class RunError(Exception):
    pass


@dataclass(frozen=True)
class Runner:
    programs: Path  # the folder of sluice and the C++ benchmarks
    folder: Path  # for logs and Sluice's outputs
    nvme: Path
    timeout: float

    def rates(self) -> Result:
        """The host's, which the planner then uses too."""
        command = [self.programs / "sluice", "doctor", "--nvme", self.nvme]
        *_, (_, last) = self.call("doctor", command)
        return read_json(Path(last.split('"')[1]))

    def chats(self, vocabulary: int) -> Path:
        path = self.folder / f"chats-{vocabulary}.jsonl"
        if not path.exists():
            write_chats(path, vocabulary=vocabulary)
        return path

    def sluice(self, name: str, config: Path, *overrides: str) -> Result:
        output = self.folder / name
        command = [self.programs / "sluice", "train", config, f"output={output}", *overrides]
        command += ["checkpoint.resume=false", f"data.cache={self.folder / 'tokens'}"]
        if "nvme_paths" in config.read_text():
            command.append(f"memory.nvme_paths={self.nvme}")
        lines = self.call(name, command)

        events = map(json.loads, (output / "metrics.jsonl").read_text().splitlines())
        steps = [event for event in events if event["event"] == "step"]
        steady = steps[WARM_UP_STEPS:]
        summary = read_json(output / "summary.json")
        seconds = [step["seconds"] for step in steps]
        ends = [at for at, line in lines if line.startswith("step ")]
        return {
            "tokens_per_second": steady_rate([step["tokens"] for step in steps], seconds),
            "mfu": statistics.median(step["mfu"] for step in steady),
            "max_expert_load": statistics.median(step.get("max_expert_load", 0) for step in steady),
            "step_seconds": seconds,
            # Only the second step's end shows that the first one's update is over.
            "start_seconds": ends[1],
            "ready_seconds": ends[0] - seconds[0],
            "step_ends": ends,
            "gpu_bytes": summary["peak_bytes"]["device"],
            "host_bytes": summary["peak_resident_bytes"],
            "wait_seconds": {
                cause: statistics.median(step["wait_seconds"][cause] for step in steady)
                for cause in steady[0]["wait_seconds"]
            },
            "device": summary["device_name"],
            "plan": summary["plan"],
            "predicted_bytes": summary["predicted_bytes"],
            "predicted_step_seconds": summary["predicted_step_seconds"],
        }

    def peer(self, name: str, peer: Peer | ChatPeer) -> Result:
        """On the workload that Sluice has just run as `name`."""
        config = read_json(self.folder / name / "config.json")
        log, model = f"{name}-{peer.name.lower()}", config["model"]["path"]
        rows, length = config["train"]["global_batch"], config["data"]["sequence_length"]
        if isinstance(peer, ChatPeer):
            arguments = [model, *config["data"]["train"], f"--micro-tokens={peer.micro_tokens}"]
            arguments += [f"--rows={rows}", f"--lora={(config['lora'] or {}).get('rank', 0)}"]
            result = self.script(log, "finetune.py", *arguments, *peer.arguments)
        else:
            result = self.peers_script(
                log,
                *peer.arguments,
                model,
                f"--length={length}",
                f"--rows={rows}",
                f"--micro-batch={peer.micro_batch}",
                f"--clip={config['optimizer']['clip_norm']}",
                f"--steps={config['train']['steps']}",
                f"--nvme={self.nvme}",
            )
            result["step_tokens"] = [rows * length] * len(result["step_seconds"])
        rate = steady_rate(result["step_tokens"], result["step_seconds"])
        return {"tokens_per_second": rate} | result

    def save(self, name: str, task: Saving) -> Result:
        """What the steps after the save take beyond their usual time is lost to it."""
        between = task.steps_between
        overrides = [f"train.steps={2 * between - 1}", f"checkpoint.every={between}"]
        overrides.append(f"memory.host_budget={task.host_budget}")
        ends = self.sluice(name, CHECKOUT / task.config, *overrides)["step_ends"]
        usual = (ends[between - 1] - ends[WARM_UP_STEPS]) / (between - 1 - WARM_UP_STEPS)
        checkpoint = self.folder / name / f"checkpoints/step-{between}"
        manifest = read_json(checkpoint / "manifest.json")
        shutil.rmtree(checkpoint)
        size = sum(file["bytes"] for file in manifest["files"])
        return {
            "lost_seconds": ends[-1] - ends[between - 1] - (between - 1) * usual,
            "bytes": size,
            "bytes_per_second": size / manifest["run"]["save_seconds"],
            "disk_bytes_per_second": new_file_rate(self.folder / "new-file", size),
        }

    def grpo(self, task: Rollouts) -> Result:
        generator = random.Random(0)
        with (self.folder / "tasks.jsonl").open("w") as file:
            for _ in range(task.prompts):
                text = "".join(generator.choices(string.ascii_letters, k=task.prompt_tokens))
                print(json.dumps({"prompt": text}), file=file)
        reward = self.folder / "reward.py"
        reward.write_text("def place(completions):\n    return range(len(completions))\n")
        overrides = [f"data.train={file.name}", f"objective.reward={reward}:place"]
        result = self.sluice("grpo", CHECKOUT / task.config, *overrides)
        return result | {"seconds": statistics.median(result["step_seconds"][WARM_UP_STEPS:])}

    def attention(self) -> Result:
        *_, (_, last) = self.call("attention", [self.programs / "attention_bench"])
        return dict(json.loads(last))

    def generate(self, task: Generation) -> Result:
        vocabulary = range(read_json(CHECKOUT / task.model)["vocab_size"])
        generator = random.Random(0)
        with (self.folder / "prompts.jsonl").open("w") as file:
            for _ in range(task.prompts):
                ids = generator.choices(vocabulary, k=task.prompt_tokens)
                print(json.dumps({"input_ids": ids}), file=file)
        command = [self.programs / "sluice", "generate", task.model, "--prompts", file.name]
        lines = self.call("generate", [*command, f"--max-tokens={task.new_tokens}"])
        printed = "".join(line for _, line in lines).replace(",", "")
        tokens, seconds = re.findall(r"Generated (\d+) token\(s\) in (\S+) s", printed)[0]
        return {"tokens": int(tokens), "tokens_per_second": int(tokens) / float(seconds)}

    def peer_generate(self, task: Generation) -> Result:
        """From the prompts that Sluice has just completed."""
        arguments = [task.model, f"--new-tokens={task.new_tokens}"]
        arguments.append(f"--prompts={self.folder / 'prompts.jsonl'}")
        return self.peers_script("generate-transformers", "generate", *arguments)

    def adam(self) -> Result:
        *_, (_, last) = self.call("cpu-adam", [self.programs / "adam_bench"])
        return dict(json.loads(last))

    def peer_adam(self, ours: Result) -> Result:
        same = (f"--{key}={ours[key]}" for key in ("parameters", "threads", "seconds"))
        return self.peers_script("cpu-adam-deepspeed", "cpu-adam", *same)

    def peers_script(self, log: str, *arguments: str) -> Result:
        return self.script(log, "peers.py", *arguments)

    def script(self, log: str, name: str, *arguments: str) -> Result:
        lines = self.call(log, [sys.executable, CHECKOUT / "bench" / name, *arguments])
        return dict(json.loads([line for _, line in lines if line.startswith('{"')][-1]))

    def call(self, log: str, command: list[Any]) -> list[tuple[float, str]]:
        """The command's lines, each with the seconds since its launch."""
        path = self.folder / f"{log}.log"
        lines = []
        began = time.perf_counter()
        with (
            path.open("w", buffering=1) as file,
            subprocess.Popen(
                list(map(str, command)),
                cwd=CHECKOUT,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                start_new_session=True,  # so that its workers can be ended with it
            ) as process,
        ):
            watcher = threading.Thread(target=end_group, args=(process, self.timeout))
            watcher.start()
            try:
                for line in process.stdout or ():
                    lines.append((time.perf_counter() - began, line))
                    file.write(f"{lines[-1][0]:7.1f} {line}")
            except BaseException:
                process.kill()
                raise
            finally:
                watcher.join()
        if process.returncode != 0:
            taken = time.perf_counter() - began
            raise RunError(f"status {process.returncode} after {taken:.0f} s; see {path.name}")
        return lines


def end_group(leader: subprocess.Popen[str], timeout: float) -> None:
    """When its leader ends or overruns. Workers that are left would hold its output open."""
    with suppress(subprocess.TimeoutExpired):
        leader.wait(timeout)
    with suppress(ProcessLookupError):
        os.killpg(leader.pid, signal.SIGKILL)


def steady_rate(tokens: list[int], seconds: list[float]) -> float:
    rates = [count / taken for count, taken in zip(tokens, seconds, strict=True)]
    return statistics.median(rates[WARM_UP_STEPS:])


def new_file_rate(path: Path, size: int) -> float:
    """The disk's own, in bytes a second: large direct writes, and a sync."""
    block = mmap.mmap(-1, 2**25)
    block.write(random.randbytes(len(block)))
    began = time.perf_counter()
    with os.fdopen(
        os.open(path, os.O_CREAT | os.O_WRONLY | os.O_DIRECT), "wb", buffering=0
    ) as file:
        while (written := file.tell()) < size:
            file.write(block)
        os.fsync(file.fileno())
    seconds = time.perf_counter() - began
    path.unlink()
    return written / seconds


def read_json(path: Path) -> Result:
    return dict(json.loads(path.read_text()))
