"""DPO and GRPO in plain PyTorch, and small tasks in bytes to compare them on."""

import copy
import json
import random
import sys
from collections import defaultdict

import torch
from torch.nn.functional import logsigmoid

import oracle

MODEL = oracle.FAMILIES["llama3"] | {"vocab_size": 256}
# A record's ids are then the bytes of its prompt and its answer.
IN_BYTES = {
    "model.tokenizer": "bytes",
    "data.chat_template": "{% for m in messages %}{{ m.content }}{% endfor %}",
    "data.sequence_length": 64,
}
LETTERS = "abcdefgh"


def words(count, seed):
    generator = random.Random(seed)
    return [
        "".join(generator.choices(LETTERS, k=generator.randint(1, 20))) + str(index)
        for index in range(count)
    ]


def log_probabilities(model, prompt, answer, temperature=1):
    """Of each of the answer's tokens."""
    ids = torch.tensor(list((prompt + answer).encode()))
    logits = model(ids[None]).logits[0, :-1] / temperature
    return logits.log_softmax(-1).gather(1, ids[1:, None])[-len(answer) :, 0]


def in_batches(items, size):
    return [items[first : first + size] for first in range(0, len(items), size)]


class Method:
    """Trains `model` against a copy of it, and keeps each step's figures."""

    def __init__(self, model, settings):
        self.model = model
        self.reference = copy.deepcopy(model).requires_grad_(False)
        self.settings = settings
        self.figures = defaultdict(list)
        self.steps = 0

    def setting(self, name, default=None):
        return self.settings.get(f"objective.{name}", default)

    def train(self, batches):
        return oracle.optimize(self.model, batches, self.step, self.settings)

    def step(self, batch):
        every = self.setting("mixup_every")
        if every and self.steps > 0 and self.steps % every == 0:
            for old, new in zip(self.reference.parameters(), self.model.parameters(), strict=True):
                old.lerp_(new.detach(), self.setting("mixup_alpha"))
        figures = self.figures_of(batch)
        for name, value in figures.items():
            self.figures[name].append(value.item())
        self.steps += 1
        return figures["loss"]


PAIRS = [
    {"prompt": prompt, "chosen": chosen, "rejected": rejected.upper()}
    for prompt, chosen, rejected in zip(words(21, 0), words(21, 1), words(21, 2), strict=True)
]


def dpo_settings(sluice, model=MODEL):
    settings = {"model.path": oracle.save_model(model, sluice.folder / "model")}
    settings |= sluice.shared_cache
    return settings | sluice.records(PAIRS) | oracle.RECIPE | IN_BYTES | {"objective.type": "dpo"}


class Dpo(Method):
    def gains(self, pairs, side):
        return [
            log_probabilities(self.model, pair["prompt"], pair[side])
            - log_probabilities(self.reference, pair["prompt"], pair[side])
            for pair in pairs
        ]

    def figures_of(self, pairs):
        beta, doubt = self.setting("beta", 0.1), self.setting("label_smoothing", 0)
        sides = [self.gains(pairs, side) for side in ("chosen", "rejected")]
        chosen, rejected = (beta * torch.stack([it.sum() for it in side]) for side in sides)
        margin = chosen - rejected
        losses = -(1 - doubt) * logsigmoid(margin) - doubt * logsigmoid(-margin)
        if self.setting("loss") == "ipo":
            gaps = torch.stack([a.mean() - b.mean() for a, b in zip(*sides, strict=True)])
            losses = (gaps - 1 / (2 * beta)) ** 2
        wins = margin > 1e-5  # a model ties with its copy, though torch may round the two apart
        figures = {"loss": losses, "margin": margin, "accuracy": wins.float()}
        figures |= {"chosen_reward": chosen, "rejected_reward": rejected}
        return {name: values.mean() for name, values in figures.items()}


PROMPTS = words(6, 3)
# The share of "a" in a completion. It logs what it is asked, for Grpo to train on the same.
REWARD = """
import json, sys
with open(sys.argv[1], "ab", buffering=0) as log:
    for line in sys.stdin:
        attempt = json.loads(line)
        attempt["reward"] = attempt["completion"].count("a") / len(attempt["completion"])
        log.write(json.dumps(attempt).encode() + b"\\n")
        print(attempt["reward"])
"""


def python_reward(script, *arguments):
    command = [sys.executable, "-IS", "-c", script, *map(str, arguments)]
    return {"objective.reward": {"command": command}}


def grpo_settings(sluice, model=MODEL):
    settings = {"model.path": oracle.save_model(model, sluice.folder / "model")}
    settings |= sluice.shared_cache
    settings |= sluice.records([{"prompt": prompt} for prompt in PROMPTS])
    settings |= oracle.RECIPE | IN_BYTES | python_reward(REWARD, sluice.folder / "attempts.jsonl")
    return settings | {
        "train.global_batch": 8,
        "objective.type": "grpo",
        "objective.group_size": 4,
        "objective.temperature": 0.6,
        "objective.max_new_tokens": 9,
        "objective.stop_tokens": ord("."),
        "objective.suppress_tokens": [it for it in range(256) if chr(it) not in LETTERS + "."],
    }


def logged_rollouts(sluice):
    """Each is a list of groups. The log is used up."""
    log = sluice.folder / "attempts.jsonl"
    attempts = [json.loads(line) for line in log.read_text().splitlines()]
    log.unlink()
    return in_batches([[it for it in attempts if it["prompt"] == each] for each in PROMPTS], 2)


class Grpo(Method):
    def train(self, rollouts):
        repeats = self.setting("updates_per_rollout", 1)
        return super().train([rollout for rollout in rollouts for _ in range(repeats)])

    def scores(self, model, attempts):
        heat = self.setting("temperature")
        return torch.cat(
            [log_probabilities(model, it["prompt"], it["completion"], heat) for it in attempts]
        )

    def figures_of(self, groups):
        attempts = [attempt for group in groups for attempt in group]
        rewards = torch.tensor([[it["reward"] for it in group] for group in groups])
        lengths = torch.tensor([len(it["completion"]) for it in attempts])
        spread = rewards.std(1, keepdim=True)
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (spread + 1e-4)
        advantages = advantages.flatten().repeat_interleave(lengths)

        now = self.scores(self.model, attempts)
        if self.steps % self.setting("updates_per_rollout", 1) == 0:
            self.sampled_from = now.detach()
        ratio = (now - self.sampled_from).exp()
        eps, beta = self.setting("clip_eps", 0.2), self.setting("beta", 0.04)
        gain = torch.min(ratio * advantages, ratio.clamp(1 - eps, 1 + eps) * advantages)
        shortfall = self.scores(self.reference, attempts) - now if beta else now * 0
        kl = shortfall.exp() - shortfall - 1

        figures = {"loss": beta * kl - gain, "kl": kl, "ratio": ratio, "reward": rewards}
        figures |= {"clipped": gain < ratio * advantages, "flat_groups": spread == 0}
        truncated = torch.tensor([not it["completion"].endswith(".") for it in attempts])
        figures |= {"length": lengths, "truncated": truncated}
        return {name: values.float().mean() for name, values in figures.items()}


def assert_same_figures(run, method):
    for name, values in method.figures.items():
        torch.testing.assert_close(
            run.series(name), values, rtol=0, atol=1e-4, msg=lambda text, name=name: name + text
        )
