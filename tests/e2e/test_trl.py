"""Each loss trains as TRL's own trainer computes it, on its own reading of the same records."""

import importlib
import json
import math
import runpy

import datasets
import pytest
import tokenizers
import torch
import transformers

import oracle
from harness import OFFLOADED, assert_same_bits
from objectives import PAIRS, PROMPTS, dpo_settings, grpo_settings, in_batches

END = "."
ENDED_PAIRS = [
    pair | {side: pair[side] + END for side in ("chosen", "rejected")} for pair in PAIRS[:16]
]
# The third batch has only good answers.
VERDICTS = [
    {"prompt": pair["prompt"], "completion": pair["chosen"], "label": at % 3 > 0 or 8 <= at < 12}
    for at, pair in enumerate(ENDED_PAIRS)
]
REWARDS = """
def share(completions, letter, **others):
    return [text.count(wanted) / 9 for text, wanted in zip(completions, letter)]

async def brief(completion_ids, is_timed, **others):
    return [-len(ids) if timed else None for ids, timed in zip(completion_ids, is_timed)]

def some(completions, prompts, **others):
    '''It says nothing of some completions, and the same of all those of the second prompt.'''
    return [
        1.0 if prompt.endswith("1") else None if text[:1] == "a" else text.count("c")
        for prompt, text in zip(prompts, completions)
    ]
"""
TASKS = [
    {"prompt": prompt, "letter": "abcd"[at % 4], "is_timed": at % 3 == 0}
    for at, prompt in enumerate(PROMPTS)
]


@pytest.fixture(autouse=True)
def in_the_files_order(monkeypatch):
    """KTOTrainer shuffles its records, whatever its settings say."""
    monkeypatch.setattr(datasets.Dataset, "shuffle", lambda dataset, **_: dataset)


def byte_tokenizer():
    """For ASCII, in which an answer ends with END."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({chr(it): it for it in range(256)}, []))
    backend.decoder = tokenizers.decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END)


def trl_trainer(sluice, settings, module, name, records, arguments, **options):
    classes = importlib.import_module(module)
    batch = settings["train.global_batch"]
    config = getattr(classes, f"{name}Config")(
        output_dir=sluice.folder / "trl",
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        dataloader_pin_memory=False,
        per_device_train_batch_size=batch,
        train_sampling_strategy="sequential",
        **arguments,
    )
    tokenizer = byte_tokenizer()
    tokenizer.pad_token = "\0"
    trainer = getattr(classes, f"{name}Trainer")(
        model=transformers.AutoModelForCausalLM.from_pretrained(settings["model.path"]),
        args=config,
        train_dataset=datasets.Dataset.from_list(records),
        processing_class=tokenizer,
        **options,
    )
    trainer.current_gradient_accumulation_steps = 1
    return trainer


def train_with(trainer, batches, settings):
    def loss_of(batch):
        return trainer.compute_loss(trainer.model, batch() if callable(batch) else batch)

    return oracle.optimize(trainer.model, batches, loss_of, settings)


def assert_resumes(sluice, settings, unbroken, ranks):
    broken = sluice.with_output(settings)
    sluice.train(broken | {"train.stop_after": 3}, ranks)
    assert_same_bits(sluice.train(broken | OFFLOADED, ranks), unbroken)


PREFERENCES = {
    "kto": (
        {"objective.beta": 0.3, "objective.undesirable_weight": 1.7, "train.micro_batch": 1},
        ("trl", "KTO", VERDICTS, {"beta": 0.3, "undesirable_weight": 1.7}),
    ),
    "orpo": (
        {"objective.beta": 0.4},
        ("trl.experimental.orpo", "ORPO", ENDED_PAIRS, {"beta": 0.4}),
    ),
    "simpo": (
        {"objective.beta": 2, "objective.simpo_gamma": 0.8, "objective.label_smoothing": 0.1},
        (
            "trl.experimental.cpo",
            "CPO",
            ENDED_PAIRS,
            {
                "loss_type": "simpo",
                "cpo_alpha": 0,
                "beta": 2,
                "simpo_gamma": 0.8,
                "label_smoothing": 0.1,
            },
        ),
    ),
}


@pytest.mark.long_except("kto*")
@pytest.mark.parametrize(("loss", "ranks"), [("kto", None), ("orpo", 2), ("simpo", None)])
def test_preference_losses_match_and_resume(sluice, loss, ranks):
    changes, (module, name, records, arguments) = PREFERENCES[loss]
    settings = dpo_settings(sluice) | sluice.records(records) | changes | {"objective.loss": loss}
    run = sluice.train(settings, ranks)
    trainer = trl_trainer(sluice, settings, module, name, records, arguments)
    oracle.assert_matches(run, train_with(trainer, list(trainer.get_train_dataloader()), settings))
    if loss == "kto":
        assert run.series("kl") == pytest.approx(trainer._metrics["train"]["kl"], abs=1e-4)
        assert max(run.series("kl")) > 0.01
        assert run.series("rejected_reward")[2] is None
    else:
        expected = trainer._stored_metrics["train"]["rewards/margins"]
        assert run.series("margin") == pytest.approx(expected, abs=1e-4)
        assert not (run.output / "reference").exists()
    assert_resumes(sluice, settings, run, ranks)


@pytest.mark.long
def test_kto_takes_pairs_as_trl_does(sluice):
    """TRL puts all the chosen answers first, so only a step with all of them is the same."""
    settings = dpo_settings(sluice) | sluice.records(ENDED_PAIRS[:4]) | {"objective.loss": "kto"}
    settings |= {"train.global_batch": 8, "train.epochs": 4, "train.sequence_parallel": 2}
    run = sluice.train(settings, ranks=2)
    halves = settings | {"train.global_batch": 4}
    trainer = trl_trainer(sluice, halves, "trl", "KTO", ENDED_PAIRS[:4], {})
    whole = trainer.data_collator(list(trainer.train_dataset))
    oracle.assert_matches(run, train_with(trainer, [whole] * 4, settings))


REPEATED = {"objective.updates_per_rollout": 2}
POLICIES = {
    "dapo": (
        {"objective.clip_eps": 0.03, "objective.clip_eps_high": 0.08} | REPEATED,
        {"beta": 0.04, "epsilon": 0.03, "epsilon_high": 0.08, "use_bias_correction_kl": False},
        {"share": 1, "brief": 0.1},
    ),
    "dr_grpo": ({}, {"loss_type": "dr_grpo", "scale_rewards": "none"}, {"some": 0.5}),
    "gspo": (
        {"objective.clip_eps": 0.02, "train.sequence_parallel": 2} | REPEATED,
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.02},
        {"some": 1},
    ),
}


def replayed(lines):
    return {
        "prompt_ids": [list(it["prompt"].encode()) for it in lines],
        "completion_ids": [list(it["completion"].encode()) for it in lines],
        "logprobs": None,
    }


@pytest.mark.long
@pytest.mark.parametrize(("loss", "ranks"), [("dapo", 3), ("dr_grpo", None), ("gspo", 2)])
def test_policy_losses_and_rewards_match_and_resume(sluice, loss, ranks):
    changes, arguments, weights = POLICIES[loss]
    file = sluice.folder / "rewards.py"
    file.write_text(REWARDS)
    settings = grpo_settings(sluice) | sluice.records(TASKS) | changes | {"objective.loss": loss}
    settings["objective.reward"] = [
        {"function": f"rewards.py:{name}", "weight": weight} for name, weight in weights.items()
    ]
    settings |= {"train.epochs": 2}
    run = sluice.train(settings, ranks)

    lines = list(map(json.loads, (run.output / "completions.jsonl").read_text().splitlines()))
    rollouts = iter(in_batches(lines, 8))
    repeats = settings.get("objective.updates_per_rollout", 1)
    arguments = arguments | {"num_generations": 4, "num_iterations": repeats, "temperature": 0.6}
    arguments |= {"max_completion_length": 9, "reward_weights": list(weights.values())}
    trainer = trl_trainer(
        sluice,
        settings,
        "trl",
        "GRPO",
        TASKS,
        arguments,
        reward_funcs=[runpy.run_path(file)[name] for name in weights],
        rollout_func=lambda *_: replayed(next(rollouts)),
    )
    scored = {}

    def step(number, tasks):
        if number not in scored:
            scored[number] = trainer._generate_and_score_completions(tasks)
        return scored[number]

    groups = in_batches([task for task in TASKS * 2 for _ in range(4)], 8)
    batches = [lambda it=it: step(*it) for it in enumerate(groups) for _ in range(repeats)]
    oracle.assert_matches(run, train_with(trainer, batches, settings))
    advantages = torch.cat([it["advantages"] for it in scored.values()]).tolist()
    assert [it["advantage"] for it in lines] == pytest.approx(advantages, abs=1e-4)
    for name in weights:
        means = trainer._metrics["train"][f"rewards/{name}/mean"]
        means = [None if math.isnan(it) else it for it in means]
        assert run.series(f"rewards/{name}")[::repeats] == pytest.approx(means, abs=1e-4)
    assert (max(run.series("clipped")) > 0) == (repeats > 1)

    # Only what has an advantage, or a reference to keep to, has run through the model.
    counted = [it for it in lines if it["advantage"] != 0 or loss == "dapo"]
    assert (len(counted) < len(lines)) == (loss != "dapo")
    assert sum(run.series("trained_tokens")) == repeats * sum(
        len(it["completion"]) for it in counted
    )
    assert_resumes(sluice, settings, run, ranks)
