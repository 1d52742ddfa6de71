"""LoRA, and the quantized base beneath it."""

import re

from sluice._convert.keys import Key, Section

# The projections that a regular expression is tried on, by the module that holds them.
PROJECTIONS = {
    "self_attn": ("q_proj", "k_proj", "v_proj", "o_proj"),
    "mlp": ("gate_proj", "up_proj", "down_proj"),
}
# An expression with any other word may mean modules beyond those.
PLAIN_WORDS = (
    "model language text layers d checkpoint wrapped module self cross attn mlp q k v o gate up "
    "down proj"
)
# What holds the layers. An expression is written for the one that its model has.
STACKS = ("model", "model.language_model", "language_model.model", "model.text_model")
# The keys that shape a new adapter, in all of the tools.
SHAPE = (
    "lora_r lora_rank lora_alpha lora_dropout lora_target lora_target_modules lora_target_linear "
    "lora_target_parameters lora_modules_to_save additional_target use_rslora peft_use_rslora"
)


def read_lora(file: Section, switch: Key, start: Key | None = None) -> None:
    """Adapters, which `switch` has asked for: new ones, or the one that `start` names."""
    switch.use({}, "the lora section")
    if start and start.is_on:
        settings = {"lora.start_from": start.text()}
        if file.account.settings.get("objective.type"):
            start.differ("and the reference model has that adapter too", settings)
        else:
            start.use(settings)
        file.pass_over(SHAPE, "the adapter has its own")
        return
    file["lora_r"].copy_number("lora.rank")
    file["lora_alpha"].copy_number("lora.alpha")
    file["lora_dropout"].copy_number("lora.dropout")
    modules, experts = file["lora_target_modules"], file["lora_target_parameters"]
    if "lora.targets" not in file.account.settings and (modules.is_on or not experts.is_on):
        _read_targets(modules)
    if experts.is_on:
        _read_experts(experts)
    if (whole := file["lora_modules_to_save"]).is_on:
        whole.use({"lora.train_also": whole.names()})
    if file["use_rslora"].flag():
        file["use_rslora"].use({"lora.rslora": True})
    file.pass_over(SHAPE, "it is off, or another key decides")


def read_no_lora(file: Section, switch: Key) -> None:
    """A run that trains the model itself."""
    switch.use({}, "there is no lora section, so the model's own weights are trained")
    file.pass_over(SHAPE, "there are no adapters")


def _read_targets(key: Key) -> None:
    if not key.is_on:
        key.use({"lora.targets": ["q_proj", "v_proj"]}, "which PEFT takes in most families")
        return
    is_pattern = isinstance(key.value, str) and re.search(r"[*+(\[\\|^$]", key.value)
    names = _matched_by(key.value) if is_pattern else key.names()
    if names in (["all"], ["all-linear"]):
        key.use({"lora.targets": "all-linear"})
    elif not names:
        key.refuse("Sluice adapts projections by name, in every layer. List their names")
    elif {"embed_tokens", "lm_head"} & set(names):
        key.refuse("Sluice has no adapters on the embedding or the head. Train those whole")
    else:
        key.use({"lora.targets": names})


def _matched_by(pattern: str) -> list[str]:
    """The projections that a regular expression picks, or none if it is not that simple."""
    words = re.findall(r"[A-Za-z]+|\d+", pattern.replace("0-9", "d"))
    if not set(words) <= set(PLAIN_WORDS.split()):
        return []
    try:
        matches = re.compile(pattern).fullmatch
    except re.error:
        return []
    return [
        name
        for module, names in PROJECTIONS.items()
        for name in names
        if any(all(matches(f"{it}.layers.{at}.{module}.{name}") for at in (0, 10)) for it in STACKS)
    ]


def _read_experts(key: Key) -> None:
    """PEFT reaches a mixture's experts as parameters, and Sluice as one more target."""
    names = sorted(name.rpartition("experts.")[2] for name in key.names())
    if names != ["down_proj", "gate_up_proj"]:
        key.refuse(
            "of such parameters, Sluice adapts the experts' gate_up_proj and down_proj, both"
        )
        return
    before = key.account.settings.pop("lora.targets", [])
    key.use({"lora.targets": before if before == "all-linear" else [*before, "experts"]})


def read_quantized(key: Key, bits: float) -> None:
    """Read after the adapters."""
    if not any(name.startswith("lora.") for name in key.account.settings):
        key.refuse("only a frozen base can be quantized. Ask for LoRA too")
    elif bits == 4:
        key.use({"model.quantize": "nf4"})
    elif bits == 8:
        key.differ("a byte a weight, as with bitsandbytes' int8", {"model.quantize": "fp8"})
    else:
        key.refuse("Sluice stores a frozen base in 4 or 8 bits")


def read_bitsandbytes(file: Section) -> None:
    """load_in_4bit and load_in_8bit."""
    for bits in (4, 8):
        key = file[f"load_in_{bits}bit"]
        if key.flag():
            read_quantized(key, bits)
        else:
            key.pass_over("it is off")
