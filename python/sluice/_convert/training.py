"""The batch, the optimizer, the schedule and the precision.

transformers' Trainer runs all three tools, so these keys mean the same in each.
"""

import re
from pathlib import Path

from sluice._convert.files import read_settings
from sluice._convert.keys import Key, Section

# Those of TrainingArguments that are not Sluice's.
DEFAULTS = {
    "per_device_train_batch_size": 8,
    "num_train_epochs": 3,
    "learning_rate": 5e-5,
    "lr_scheduler_type": "linear",
    "seed": 42,
}

ADAMW = re.compile(
    r"(paged_|ao_)?adamw(_(hf|torch|apex|bnb|npu|fused|xla|32bit))*(?P<small>_[48]bit|_fp8)?"
)
SCHEDULES = {
    "constant": "constant",
    "constant_with_warmup": "constant",
    "linear": "linear",
    "cosine": "cosine",
    "cosine_with_min_lr": "cosine",
}


def read_training(file: Section, ranks: int) -> None:
    """`ranks` are those that take rows of their own."""
    file["output_dir"].copy_text("output")
    _read_length(file)
    _read_batch(file, ranks)
    _read_precision(file)
    file["seed"].copy_number("train.seed")
    if file["full_determinism"].flag():
        file["full_determinism"].use({"train.deterministic": True})
    if (order := file["train_sampling_strategy"]).word() == "sequential":
        order.use({"data.shuffle": False})
    _read_optimizer(file)
    if _deepspeed_has_schedule(file["deepspeed"]):
        file.pass_over(file["lr_scheduler_type"].path, "the DeepSpeed file has the schedule")
    else:
        _read_schedule(file)
    _read_warmup(file)


def read_model(file: Section) -> None:
    """Every tool needs one."""
    model = file["model_name_or_path"]
    if not model.text():
        model.refuse("the file names no model. Add this key")
    model.copy_text("model.path")


def _read_length(file: Section) -> None:
    steps, epochs = file["max_steps"], file["num_train_epochs"]
    if steps.number() > 0:
        steps.copy_number("train.steps")
        epochs.pass_over("max_steps decides")
    else:
        steps.pass_over("the epochs decide")
        epochs.copy_number("train.epochs")


def _read_batch(file: Section, ranks: int) -> None:
    rows, steps = file["per_device_train_batch_size"], file["gradient_accumulation_steps"]
    total = rows.count() * steps.count() * ranks
    product = f"which is {rows.count()} row(s) x {steps.count()} x {ranks} rank(s)"
    rows.use({"train.global_batch": total}, product + (" (see --ranks)" if ranks == 1 else ""))
    steps.use({}, "a factor of train.global_batch")


def _read_precision(file: Section) -> None:
    fp8, bf16, fp16 = file["fp8"], file["bf16"], file["fp16"]
    if fp8.flag():
        fp8.use({"train.precision": "fp8"})
    elif bf16.is_given and bf16.value != "auto" and (bf16.value == "full" or bf16.flag()):
        bf16.use({"train.precision": "bf16"})
    elif fp16.value != "auto" and fp16.flag() and not (bf16.is_given and bf16.value == "auto"):
        fp16.use({"train.precision": "fp16"})
    elif bf16.value == "auto":
        bf16.use({}, "train.precision stays auto, which is bf16 on a GPU")
    else:
        bf16.use({"train.precision": "fp32"})
    file.pass_over("fp8 bf16 fp16", "it is off, or another key decides the precision")


def _read_optimizer(file: Section) -> None:
    optimizer = file["optim"]
    adamw = ADAMW.fullmatch(optimizer.word() or "adamw")
    if not adamw:
        optimizer.refuse("Sluice's optimizer is AdamW. Choose adamw_torch, and a rate for it")
    elif adamw["small"]:
        optimizer.differ("AdamW with exact moments. optimizer.state=int8 stores them in 8 bits")
    else:
        optimizer.use({}, "optimizer.type stays adamw")
    if file["learning_rate"].value is None:
        file["learning_rate"].refuse("the file gives no learning rate. Add this key")
    file["learning_rate"].copy_number("optimizer.lr")
    betas = {file["adam_beta1"].path: 0.9, file["adam_beta2"].path: 0.999}
    given = [file[name] for name in betas if file[name].is_given]
    betas |= {key.path: key.number() for key in given}
    for key in given:
        key.use({"optimizer.betas": list(betas.values())})
    file["adam_epsilon"].copy_number("optimizer.eps")
    file["weight_decay"].copy_number("optimizer.weight_decay")
    file["max_grad_norm"].copy_number("optimizer.clip_norm")


def _deepspeed_has_schedule(key: Key) -> bool:
    """Keeps the DeepSpeed file if it bears on the result. Most only say where tensors rest."""
    if not key.is_on:
        key.pass_over("it is off")
        return False
    is_inline = isinstance(key.value, dict)
    if not is_inline and not Path(key.text()).is_file():
        key.differ("that file is not here. Sluice always shards, and offloads where it must")
        return False
    content = key.value if is_inline else read_settings(Path(key.text()))
    if not content.get("scheduler"):
        key.pass_over("Sluice always shards, and offloads where it must")
    elif is_inline:
        key.refuse("it has a scheduler. Move it to a JSON file, and name that here")
    else:
        key.use({"deepspeed": key.text()}, "for its scheduler")
        return True
    return False


def _read_schedule(file: Section) -> None:
    kind = file["lr_scheduler_type"]
    if kind.word() not in SCHEDULES:
        kind.refuse(f"Sluice's schedules are {', '.join(SCHEDULES)}")
        return
    kind.use({"schedule.type": SCHEDULES[kind.word()]})
    options = file["lr_scheduler_kwargs"].section()
    options["min_lr"].copy_number("schedule.min_lr")
    read_floor(options["min_lr_rate"])


def read_floor(share: Key) -> None:
    """The share of the peak rate that a decay ends at."""
    if share.is_given:
        peak = share.account.settings.get("optimizer.lr", 0)
        share.use({"schedule.min_lr": float(f"{share.number() * peak:.12g}")})


def _read_warmup(file: Section) -> None:
    steps, share = file["warmup_steps"], file["warmup_ratio"]
    if file["lr_scheduler_type"].word() == "constant" and "deepspeed" not in file.account.settings:
        file.pass_over("warmup_steps warmup_ratio", "transformers' constant schedule has none")
    elif steps.number() > 0 or (steps.is_given and not share.is_given):
        steps.copy_number("schedule.warmup_steps")
        share.pass_over("warmup_steps decides")
    elif share.number() >= 1:
        share.refuse("a warm-up's share of the run must be below 1")
    else:
        share.copy_number("schedule.warmup_steps")
        steps.pass_over("warmup_ratio decides")
