"""Evaluations, checkpoints and trackers. Read these after the data and the run's length."""

import math

from sluice._convert.keys import Key, Section

TRACKERS = ("wandb", "mlflow")
OTHER_TRACKER = "Sluice reports to W&B, MLflow and TensorBoard alone"
OWN_PACE = "checkpoint.every takes steps or a time, and its default stands"


def read_held_out(share: Key) -> None:
    """A share of the training data to evaluate on."""
    if share.number() >= 1:
        share.refuse("Sluice holds out a share, not a count. Give one such as 0.02")
    elif share.number() > 0:
        share.use({"data.eval": share.number()})
    else:
        share.pass_over("nothing is held out")


def read_evaluations(file: Section, per_epoch: Key | None = None) -> None:
    """`per_epoch` is axolotl's count of them, whose eval_steps also needs no strategy."""
    strategy, steps = file.first("eval_strategy", "evaluation_strategy"), file["eval_steps"]
    settings = file.account.settings
    if "data.eval" not in settings:
        names = "eval_strategy evaluation_strategy eval_steps evals_per_epoch early_stopping_*"
        file.pass_over(f"{names} load_best_model_at_end", "there is no data to evaluate on")
        return
    if strategy.word() == "no":
        strategy.use({}, "Sluice evaluates at the start and the end alone")
    elif per_epoch and per_epoch.is_on:
        _evaluate_by_epoch(per_epoch, per_epoch.count() * file["num_train_epochs"].number())
    elif strategy.word() == "epoch" and "train.steps" in settings:
        strategy.differ("an epoch's steps are not known yet. Set train.eval_every to them")
    elif strategy.word() == "epoch":
        _evaluate_by_epoch(strategy, settings["train.epochs"])
    elif steps.is_on:
        steps.copy_number("train.eval_every")
        strategy.use({}, "train.eval_every")
    elif strategy.word() == "steps":
        strategy.use({"train.eval_every": file["logging_steps"].number() or 500})
    file.pass_over(
        "eval_strategy evaluation_strategy eval_steps evals_per_epoch",
        "another key says how often to evaluate",
    )
    _read_best(file)


def _evaluate_by_epoch(key: Key, times: float) -> None:
    if times > 1:  # rounded down, or the steps between them could be rounded up once too often
        key.use({"train.eval_every": math.floor(1e6 / times) / 1e6}, "a share of the run")
    else:
        key.use({}, "there is always an evaluation at the end")


def _read_best(file: Section) -> None:
    patience, best = file["early_stopping_patience"], file["load_best_model_at_end"]
    if patience.is_on and "train.eval_every" in file.account.settings:
        patience.copy_number("train.patience")
    else:
        patience.pass_over("it is off, or there are no evaluations during the run")
    if best.flag():
        best.use({"export.which": "best"})
    metric = file["metric_for_best_model"]
    if (best.flag() or patience.is_on) and metric.word() not in ("", "loss", "eval_loss"):
        metric.refuse("Sluice's best checkpoint is the one with the lowest evaluation loss")


def read_checkpoints(file: Section) -> None:
    """These never change the result, so what Sluice cannot say is only reported."""
    strategy, steps = file["save_strategy"], file["save_steps"]
    run_steps = file.account.settings.get("train.steps")
    if strategy.word() == "no":
        strategy.use({"checkpoint.every": None})
    elif strategy.word() not in ("", "steps"):
        strategy.differ(OWN_PACE)
    elif steps.number() >= 1:
        steps.copy_number("checkpoint.every")
    elif steps.is_on and run_steps:
        steps.use({"checkpoint.every": math.ceil(steps.number() * run_steps)})
    elif steps.is_on:
        steps.differ(OWN_PACE)
    if file["save_total_limit"].number() > 0:
        file["save_total_limit"].copy_number("checkpoint.keep")
    file.pass_over("save_strategy save_steps save_total_limit", "the checkpoint section decides")

    resume = file["resume_from_checkpoint"]
    if isinstance(resume.value, str) and resume.is_on:
        resume.refuse("Sluice resumes only its own checkpoints. Name that folder as the model")
    else:
        resume.pass_over("a run goes on from its newest checkpoint by itself")


def read_trackers(file: Section) -> None:
    """transformers' report_to and run_name."""
    report_to = file["report_to"]
    names = [name for name in report_to.names() if name != "none"] if report_to.is_on else []
    followed = [name for name in names if name in TRACKERS]
    settings = {"track.to": followed} if followed else {}
    if set(names) - {*TRACKERS, "tensorboard"}:
        report_to.differ(OTHER_TRACKER, settings)
    elif followed:
        report_to.use(settings)
    else:
        report_to.pass_over("Sluice always writes its metrics to the output folder")
    if followed:
        file["run_name"].copy_text("track.name")
        file["wandb_project"].copy_text("track.project")
    file.pass_over("run_name wandb_project", "no tracker is on")
