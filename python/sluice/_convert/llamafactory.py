"""LLaMA-Factory's files, as of its version 0.9."""

import re
from collections.abc import Mapping
from typing import Any

from sluice._convert import adapters, monitoring, objectives, rules, sources, training
from sluice._convert.account import Account, Verdict
from sluice._convert.keys import Rule, Section
from sluice._convert.llamafactory_data import read_sources

SPELLINGS = {
    "lora_r": "lora_rank",
    "lora_target_modules": "lora_target",
    "lora_modules_to_save": "additional_target",
    "label_smoothing": "dpo_label_smoothing",
    "desirable_weight": "kto_chosen_weight",
    "undesirable_weight": "kto_rejected_weight",
    "early_stopping_patience": "early_stopping_steps",
}
DEFAULTS = training.DEFAULTS | {
    "stage": "sft",
    "finetuning_type": "lora",
    "lora_r": 8,
    "lora_target_modules": "all",
    "pref_loss": "sigmoid",
    "cutoff_len": 2048,
    "dataset_dir": "data",
    "eval_strategy": "no",
    "freeze_vision_tower": True,
    "freeze_multi_modal_projector": True,
}
# The modules of the vision tower and of the projector, by the template's name.
VISION = {
    r"qwen.*(_vl|3_5).*": (["visual.patch_embed", "visual.blocks"], ["visual.merger"]),
    r"llava.*|paligemma.*|pixtral|intern_vl": (["vision_tower"], ["multi_modal_projector"]),
}

NOT_NEEDED = {
    "Sluice chooses its own kernels": "use_unsloth* use_kv_cache infer_* use_kt kt_*",
    "the planner fits activations to the memory": (
        "disable_gradient_checkpointing use_reentrant_gc offload_folder"
    ),
    "train.precision decides, and the optimizer holds fp32": "upcast_* pure_bf16",
    "Sluice tokenizes into its own cache": "tokenized_path data_shared_file_system buffer_size",
    "`sluice report` draws the loss and the accuracy, for each source too": (
        "plot_loss compute_accuracy eval_on_each_dataset print_param_status"
    ),
    "rows are never padded": "ignore_pad_token_for_loss",
    "the embedding grows if the added tokens need it": "resize_vocab",
    "Sluice refuses records with video or sound": "video_* audio_* use_audio_in_video",
    "it is for generating, not for training": (
        "do_sample temperature top_p top_k num_beams eval_num_beams max_length max_new_tokens "
        "repetition_penalty length_penalty skip_special_tokens"
    ),
    "it has no part in this kind of run": (
        "freeze_trainable_* freeze_extra_modules create_new_adapter galore_* apollo_* badam_* "
        "oft_* ppo_* pissa_iter pissa_convert module_dropout"
    ),
}
NOT_FOLLOWED = {
    "Sluice evaluates the loss, and completes samples.prompts": "predict_with_generate",
    "train.trace_steps writes a trace": "enable_torch_profiler profile*",
    "paths of images start at the file that holds the record": "media_dir",
}
NO_EQUAL = {
    "Sluice does not run on Megatron. Give its ranks with --ranks": "use_mca *_model_parallel_size",
    "Sluice's optimizer is AdamW": "use_galore use_apollo use_badam use_adam_mini use_muon",
    "Sluice trains the model's own layers": "use_llama_pro mixture_of_depths shift_attn",
    "Sluice needs the numbers. Set the RoPE and max_position_embeddings in model.config": (
        "rope_scaling"
    ),
    "for random weights, give model.path a config.json": "train_from_scratch",
    "the chat template decides that. Set data.chat_template to one that does": (
        "default_system tool_format preserve_thinking"
    ),
    "the model's own processor sizes images. Scale them first": "image_* crop_to_patches",
    "model.freeze names what is not trained. Set it afterwards": "freeze_language_model",
    "this is a file for exporting. Use `sluice export`": "export_*",
    "model.add_tokens has no such option": "split_special_tokens new_special_tokens_config",
}
RULES = (
    Rule(
        Verdict.NOT_FOLLOWED,
        "quantization_method",
        "Sluice quantizes the base itself",
        ("bnb", "bitsandbytes"),
    ),
    *rules.rules_of(Verdict.NOT_NEEDED, NOT_NEEDED),
    *rules.rules_of(Verdict.NOT_FOLLOWED, NOT_FOLLOWED),
    *rules.rules_of(Verdict.NO_EQUAL, NO_EQUAL),
)


def translate(account: Account, content: Mapping[str, Any], ranks: int) -> None:
    """Fills the account."""
    file = Section(account, content, defaults=DEFAULTS, spellings=SPELLINGS)
    derived = {
        "lora_alpha": 2 * file["lora_r"].count(),
        "bf16": file["pure_bf16"].flag() and "auto",
    }
    file = Section(account, content, defaults=DEFAULTS | derived, spellings=SPELLINGS)
    training.read_model(file)
    training.read_training(file, ranks)
    _read_stage(file)
    read_sources(file)
    monitoring.read_held_out(file["val_size"])
    _read_chats(file)
    _read_rows(file)
    _read_method(file)
    for name in ("add_tokens", "add_special_tokens", "new_special_tokens"):
        sources.add_tokens(file[name], file[name].names())
    file["moe_aux_loss_coef"].copy_number("objective.router_loss")
    monitoring.read_evaluations(file)
    monitoring.read_checkpoints(file)
    monitoring.read_trackers(file)
    file.apply((*RULES, *objectives.RULES, *rules.RULES))


def _read_stage(file: Section) -> None:
    stage, loss = file["stage"], file["pref_loss"]
    if stage.word() in ("pt", "sft"):
        stage.use({}, "objective.type stays lm")
    elif stage.word() == "kto":
        objectives.read_preferences(file, stage, "kto", file["pref_beta"])
    elif stage.word() == "dpo":
        stage.use({"objective.type": "dpo"})
        objectives.read_preferences(file, loss, loss.word(), file["pref_beta"])
        if loss.word() == "orpo":
            note = "whose next token's loss covers the prompts too, as in TRL"
            loss.differ(note, {"objective.loss": "orpo"})
    else:
        stage.refuse("Sluice has the stages pt, sft, dpo and kto, and GRPO for rewards")


def _read_chats(file: Section) -> None:
    if file["stage"].word() == "pt":
        file.pass_over("template train_on_prompt mask_history enable_thinking", "text has no turns")
        return
    if file["template"].is_on:
        sources.read_template(file["template"])
    if (thinking := file["enable_thinking"]).is_given:
        thinking.use({"data.template_args": {"enable_thinking": thinking.flag()}})
    for name, trained in (("train_on_prompt", "all"), ("mask_history", "last")):
        if file[name].flag():
            file[name].use({"data.train_on": trained})
        else:
            file[name].pass_over("it is off")


def _read_rows(file: Section) -> None:
    stage, length, packing = file["stage"].word(), file["cutoff_len"], file["packing"]
    is_neat = file["neat_packing"].flag()
    packs = is_neat or (packing.flag() if packing.is_given else stage == "pt")
    if stage == "pt" and packs:
        length.copy_number("data.sequence_length")
    else:
        settings = {"data.sequence_length": length.count(), "data.overlong": "truncate"}
        length.use(settings, "which cuts the end, and never the prompt")
    if stage in ("pt", "sft"):
        if packs and not is_neat:
            packing.differ("and records in a row do not attend to each other", {"data.pack": True})
        else:
            packing.use({"data.pack": packs})
    file.pass_over("packing neat_packing", "data.pack decides, and keeps records apart")
    if file["disable_shuffling"].flag():
        file["disable_shuffling"].use({"data.shuffle": False})
    file.pass_over("disable_shuffling", "it is off")


def _read_method(file: Section) -> None:
    method, start = file["finetuning_type"], file["adapter_name_or_path"]
    if len(start.names()) > 1 or (start.is_on and file["create_new_adapter"].flag()):
        start.refuse("Sluice goes on with one adapter. Merge the others into the model first")
    if method.word() == "lora":
        adapters.read_lora(file, method, start)
    elif method.word() == "full":
        adapters.read_no_lora(file, method)
        _freeze_vision(file)
    else:
        method.refuse("Sluice has lora and full, and model.freeze for the parts not to train")
        file.pass_over(adapters.SHAPE, "there are no adapters")
    if (bits := file["quantization_bit"]).is_on:
        adapters.read_quantized(bits, bits.number())
    reason = "under LoRA, Sluice adapts only the language model"
    names = "freeze_vision_tower freeze_multi_modal_projector"
    file.apply([Rule(Verdict.NO_EQUAL, names, reason, (True,))])


def _freeze_vision(file: Section) -> None:
    template = file["template"].word()
    parts = next((it for name, it in VISION.items() if re.fullmatch(name, template)), ([], []))
    keys = file["freeze_vision_tower"], file["freeze_multi_modal_projector"]
    frozen = [name for key, names in zip(keys, parts, strict=True) if key.flag() for name in names]
    for key in keys:
        if not key.flag():
            key.use({}, "it is trained with the rest")
        elif frozen:
            key.use({"model.freeze": frozen})
        else:
            key.differ("if the model has that part, name its module in model.freeze")
