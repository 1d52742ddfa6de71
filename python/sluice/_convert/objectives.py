"""Preferences and rewards, by the names of TRL, whose trainers axolotl runs too."""

from pathlib import Path
from typing import Any

from sluice._convert.account import Verdict
from sluice._convert.keys import Key, Rule, Section

MIXUP_DEFAULTS = {"ref_model_mixup_alpha": 0.6, "ref_model_sync_steps": 512}
# Those of GRPOConfig that are not Sluice's, or that Sluice derives from the loss.
GRPO_DEFAULTS = {
    "beta": 0,
    "loss_type": "dapo",
    "scale_rewards": "group",
    "use_bias_correction_kl": True,
    "max_completion_length": 512,
    **MIXUP_DEFAULTS,
}
# By loss_type and importance_sampling_level.
GRPO_LOSSES = {
    ("dapo", "token"): "dapo",
    ("dr_grpo", "token"): "dr_grpo",
    ("grpo", "sequence"): "gspo",
}
GRPO_NUMBERS = {
    "beta": "objective.beta",
    "num_generations": "objective.group_size",
    "num_iterations": "objective.updates_per_rollout",
    "epsilon": "objective.clip_eps",
    "epsilon_high": "objective.clip_eps_high",
    "max_completion_length": "objective.max_new_tokens",
    "temperature": "objective.temperature",
    "top_p": "objective.top_p",
}
TRL_REWARDS = ("accuracy_reward", "reasoning_accuracy_reward", "think_format_reward")

RULES = (
    Rule(
        Verdict.NOT_NEEDED,
        "use_vllm vllm* ds3_gather_for_generation cache_implementation use_transformers_* "
        "transformers_continuous_* reward_num_workers skip_zero_advantage_batches",
        "Sluice samples with the weights that it trains",
    ),
    Rule(
        Verdict.NOT_NEEDED,
        "log_completions* num_completions_to_print log_unique_prompts wandb_log_unique_prompts "
        "log_multimodal num_generations_eval generate_during_eval dpo_generate_during_eval",
        "it only bears on what is logged",
    ),
    Rule(
        Verdict.NOT_NEEDED,
        "precompute_ref_* dpo_padding_free *use_logits_to_keep",
        "the reference's log-probabilities are computed once, and nothing is padded",
    ),
    Rule(
        Verdict.NO_EQUAL,
        "min_p generation_kwargs rollout_func max_tool_calling_iterations async_prefetch "
        "use_data_producer replay_buffer_size",
        "Sluice samples each rollout afresh, by temperature, top_k and top_p",
    ),
    Rule(Verdict.NO_EQUAL, "repetition_penalty top_entropy_quantile", "Sluice has none", (1,)),
    Rule(
        Verdict.NO_EQUAL,
        "mask_truncated_completions delta entropy_coef use_adaptive_entropy use_weighting "
        "dpo_use_weighting off_policy_mask_threshold ld_alpha dpo_ld_alpha rpo_alpha pref_ftx "
        "pref_bco_weight reference_free dpo_norm_loss alpha",
        "Sluice's losses have no such term. docs/objectives.md gives them",
    ),
    Rule(Verdict.NO_EQUAL, "loss_weights dpo_loss_weights", "a run has one loss", ([1],)),
    Rule(Verdict.NO_EQUAL, "f_divergence_type", "Sluice's is the reverse KL", ("reverse_kl",)),
    Rule(
        Verdict.NO_EQUAL,
        "multi_objective_aggregation",
        "Sluice adds the rewards, and then normalizes",
        ("sum_then_normalize",),
    ),
    Rule(
        Verdict.NO_EQUAL,
        "ref_model ref_model_name_or_path ref_model_adapters",
        "the reference is the model as the run finds it",
    ),
    Rule(
        Verdict.NO_EQUAL,
        "reward_model reward_model_name_or_path process_reward_model",
        "Sluice neither trains nor runs reward models. A reward is a function or a program",
    ),
    Rule(
        Verdict.NOT_NEEDED,
        "beta *_beta *label_smoothing simpo_gamma cpo_alpha orpo_alpha *desirable_weight "
        "kto_*_weight pref_loss ref_model_mixup_alpha ref_model_sync_steps sync_ref_model",
        "it has no part in this run's loss",
    ),
)


def read_preferences(file: Section, chooser: Key, loss: str, beta: Key) -> None:
    """`chooser` is the key that has asked for this `loss`."""
    if loss not in ("sigmoid", "ipo", "kto", "orpo", "simpo"):
        chooser.refuse("Sluice's losses for preferences are sigmoid, ipo, kto, orpo and simpo")
        return
    chooser.use({"objective.type": "dpo", "objective.loss": loss})
    beta.copy_number("objective.beta")
    if loss in ("sigmoid", "simpo") and file["label_smoothing"].is_on:
        file["label_smoothing"].copy_number("objective.label_smoothing")
    if loss == "kto":
        file["desirable_weight"].copy_number("objective.desirable_weight")
        file["undesirable_weight"].copy_number("objective.undesirable_weight")
    if loss == "simpo":
        file["simpo_gamma"].copy_number("objective.simpo_gamma")
        if file["cpo_alpha"].is_on:
            file["cpo_alpha"].refuse("CPO adds the next token's loss, and SimPO not. Set it to 0")
    _read_moving_reference(file)


def read_grpo(file: Section) -> None:
    """Read after the batch."""
    loss, level = file["loss_type"], file["importance_sampling_level"]
    if ours := GRPO_LOSSES.get((loss.word(), level.word() or "token")):
        loss.use({"objective.type": "grpo", "objective.loss": ours})
        level.use({}, "part of objective.loss")
    else:
        reason = "Sluice has dapo and dr_grpo by token, and grpo by sequence, which is GSPO"
        for key in (loss, level):
            if key.is_given:
                key.refuse(reason)
    for theirs, name in GRPO_NUMBERS.items():
        file[theirs].copy_number(name)
    if file["top_k"].is_given:
        file["top_k"].use({"objective.top_k": max(0, file["top_k"].number())})
    if (scale := file["scale_rewards"]).value == "batch":
        scale.refuse("Sluice scales by each group's deviation, or not at all")
    else:
        scale.use({"objective.scale_rewards": scale.is_on})
    _read_kl(file["use_bias_correction_kl"], file["beta"])
    _read_rollout_size(file)
    _read_rewards(file["reward_funcs"], file["reward_weights"])
    _read_moving_reference(file)


def _read_kl(correction: Key, beta: Key) -> None:
    reason = "Sluice's KL term is not weighted by the ratio"
    if not correction.flag() or not beta.is_on:
        correction.pass_over("it is off, or there is no KL term")
    elif correction.is_given:
        correction.refuse(f"{reason}. Set it to false")
    else:  # only TRL's newer versions weigh it, so a file that is silent may mean either
        correction.differ(reason, {"objective.beta": beta.number()})


def _read_rollout_size(file: Section) -> None:
    sizes = {
        "generation_batch_size": file.account.settings.get("train.global_batch"),
        "steps_per_generation": file["gradient_accumulation_steps"].count(),
    }
    for name, of_one_step in sizes.items():
        reason = f"a rollout has the completions of one step, which makes this {of_one_step}"
        file.apply([Rule(Verdict.NO_EQUAL, name, reason, (of_one_step,))])


def _read_rewards(functions: Key, weights: Key) -> None:
    places = [_place_of(name) for name in functions.names()]
    factors = weights.numbers() or [1] * len(places)
    weights.use({}, "the weights in objective.reward")
    if not places or not all(places):
        functions.refuse(
            f"expected MODULE.FUNCTION for each reward, or one of {', '.join(TRL_REWARDS)}. "
            "Without it, Sluice compares a completion's final value with the answer's"
        )
        weights.pass_over("there are no functions to weigh")
    elif len(factors) != len(places):
        weights.refuse(f"expected a weight for each of the {len(places)} function(s)")
        functions.use({}, "objective.reward")
    else:
        rewards: list[dict[str, Any]] = [
            {"function": place} | ({} if factor == 1 else {"weight": factor})
            for place, factor in zip(places, factors, strict=True)
        ]
        functions.use({"objective.reward": rewards})


def _place_of(function: str) -> str | None:
    """They import from the working folder too, where Sluice needs the file's name."""
    if function in TRL_REWARDS:
        return f"trl.rewards:{function}"
    module, _, name = function.rpartition(".")
    if not all(part.isidentifier() for part in [*module.split("."), name]):
        return None
    file = module.replace(".", "/") + ".py"
    return f"{file if '.' not in module or Path(file).is_file() else module}:{name}"


def _read_moving_reference(file: Section) -> None:
    if file["sync_ref_model"].flag():
        file["sync_ref_model"].use({}, "objective.mixup_alpha")
        file["ref_model_mixup_alpha"].copy_number("objective.mixup_alpha")
        file["ref_model_sync_steps"].copy_number("objective.mixup_every")
