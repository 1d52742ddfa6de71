"""axolotl's files, as of its version 0.21."""

from collections.abc import Mapping
from typing import Any

from sluice._convert import adapters, monitoring, objectives, rules, sources, training
from sluice._convert.account import Account, Verdict
from sluice._convert.axolotl_data import read_data
from sluice._convert.keys import Key, Rule, Section

SPELLINGS = {
    "model_name_or_path": "base_model",
    "per_device_train_batch_size": "micro_batch_size",
    "num_train_epochs": "num_epochs",
    "optim": "optimizer",
    "lr_scheduler_type": "lr_scheduler",
    "use_rslora": "peft_use_rslora",
    "label_smoothing": "dpo_label_smoothing",
    "desirable_weight": "kto_desirable_weight",
    "undesirable_weight": "kto_undesirable_weight",
}
DEFAULTS = {
    "output_dir": "./model-out",
    "per_device_train_batch_size": 1,
    "num_train_epochs": 1,
    "lr_scheduler_type": "cosine",
    "seed": 42,
    "bf16": "auto",
    "sequence_len": 512,
    "excess_length_strategy": "drop",
    "cpo_alpha": 1,
}
GRPO_DEFAULTS = objectives.GRPO_DEFAULTS | {
    "ref_model_mixup_alpha": 0.9,
    "ref_model_sync_steps": 64,
}
# Those that only make a run faster or smaller, or log it.
HARMLESS_PLUGINS = (
    "CutCrossEntropyPlugin LigerPlugin KernelsPlugin SwanLabPlugin ExpertParallelPlugin"
)

NOT_NEEDED = {
    "Sluice chooses its own kernels": (
        "*_attention flex_attn_* flash_optimum *_kernel *cut_cross_entropy chunked_cross_entropy* "
        "tiled_mlp* use_scattermoe use_sonicmoe deepcompile sdpa_varlen gemma4_hybrid_attn_impl "
        "llama4_linearized_experts batch_flattening lora_fan_in_fan_out autotune_* moe_bnb_fast "
        "moe_dequant_chunk_size"
    ),
    "Sluice always shards, and offloads where it must": (
        "dp_*_size expert_parallel_* heads_k_stride ring_attn_func device max_memory lora_on_cpu "
        "gpu_memory_limit layer_offloading ple_cpu_offload selective_checkpointing gc_*steps "
        "experimental_skip_move_to_device qlora_sharded_model_loading torchdistx_path"
    ),
    "Sluice takes the classes from the model's config": (
        "model_type type_of_model tokenizer_type processor_type tokenizer_use_* tokenizer_legacy "
        "tokenizer_save_jinja_files is_*_derived_model"
    ),
    "Sluice tokenizes once into its own cache, on all cores": (
        "dataset_prepared_path dataset_processes dataset_keep_in_memory skip_prepare_dataset "
        "streaming_multipack_buffer_size pretrain_multipack_buffer_size"
    ),
    "data.pack decides, and records in a row never attend to each other": (
        "eval_sample_packing sample_packing_* multipack_real_batches pretrain_multipack_attn"
    ),
    "train.precision decides, and the optimizer holds fp32": (
        "bfloat16 float16 torch_dtype fp32_norm* embeddings_skip_upcast lora_fp32_gradients "
        "peft_autocast_adapter_dtype"
    ),
    "Sluice quantizes the base in its own way, if model.quantize is set": (
        "quantize_moe_experts nf4_backend"
    ),
    "Sluice finds the end of a turn from the template": "eot_tokens",
    "Sluice always writes its metrics to the output folder": "use_tensorboard include_tkps",
    "a run goes on from its newest checkpoint by itself": "auto_resume_from_checkpoints",
    "it only bears on how axolotl checks or reports": "strict eval_table_size eval_max_new_tokens",
    "Sluice does not need it to add tokens": "mean_resizing_embeddings peft_ensure_weight_tying",
}
NOT_FOLLOWED = {
    monitoring.OWN_PACE: "saves_per_epoch save_first_step dynamic_checkpoint",
    "Sluice does not stop a run for a high loss": "loss_watchdog_*",
    "the embedding grows only by the tokens that are added": "resize_token_embeddings_to_32x",
    "Sluice evaluates the loss, and completes samples.prompts": (
        "do_bench_eval bench_* do_causal_lm_eval eval_causal_lm_metrics eval_sequence_len "
        "generate_samples num_generation_samples generation_*"
    ),
    "train.precision=fp32 asks for that": "float32",
    monitoring.OTHER_TRACKER: "use_otel_metrics otel_*",
    "train.trace_steps writes a trace": "profiler_steps* sync_profiler_*",
    "nothing is uploaded": "push_dataset_to_hub",
    "a prompt may fill whatever the row leaves": "max_prompt_len",
}
NO_EQUAL = {
    "model.freeze names what is not trained, such as layers.1?.mlp. Set it afterwards": (
        "unfrozen_parameters freeze_mm_modules"
    ),
    "Sluice trains LoRA and rsLoRA, of one rank in all layers and from their usual start": (
        "relora* jagged_restart_* lisa_* peft peft_layer* lora_*_pattern"
    ),
    "Sluice's optimizer is AdamW, with one rate for all weights": "embedding_lr* lr_groups",
    "Sluice's schedules have no such phase": "lr_quadratic_warmup cosine_constant_lr_ratio",
    "Sluice quantizes only a frozen base, as it loads it": (
        "qat gptq* model_quantization_config* use_onebitllms nvfp4_merge_aware"
    ),
    "Sluice trains on the records as they are. Change the data first": (
        "dataset_exact_deduplication min_sample_len default_system_message curriculum_sampling "
        "dataset_shard_* image_size image_resize_algorithm"
    ),
    "Sluice keeps the tokenizer's tokens and their rows as they are": (
        "added_tokens_overrides fix_untrained_tokens shrink_embeddings"
    ),
    "for random weights, give model.path a config.json": "reinit_weights",
    "Sluice trains causal language models, with its own loop": (
        "trainer_cls num_labels ebft diffusion* use_pose"
    ),
}
RULES = (
    Rule(Verdict.NO_EQUAL, "s2_attention scaling_softmax", "Sluice's attention is the model's own"),
    Rule(Verdict.NO_EQUAL, "peft_init_lora_weights", "adapters start as usual", (True,)),
    *rules.rules_of(Verdict.NOT_NEEDED, NOT_NEEDED),
    *rules.rules_of(Verdict.NOT_FOLLOWED, NOT_FOLLOWED),
    *rules.rules_of(Verdict.NO_EQUAL, NO_EQUAL),
)


def translate(account: Account, content: Mapping[str, Any], ranks: int) -> None:
    """Fills the account."""
    file = Section(account, content, defaults=DEFAULTS, spellings=SPELLINGS)
    _read_model(file)
    _read_training(file, ranks)
    _read_objective(file)
    read_data(file)
    _read_tokens(file)
    _read_adapter(file)
    monitoring.read_evaluations(file, file["evals_per_epoch"])
    monitoring.read_checkpoints(file)
    _read_trackers(file)
    plugins = file["plugins"]
    others = [it for it in plugins.names() if it.split(".")[-1] not in HARMLESS_PLUGINS.split()]
    if others:
        plugins.refuse(f"Sluice has nothing like {', '.join(others)}")
    else:
        plugins.pass_over("these only change the speed, the memory or the logs")
    file.apply((*RULES, *objectives.RULES, *rules.RULES))


def _read_model(file: Section) -> None:
    training.read_model(file)
    file["tokenizer_config"].copy_text("model.tokenizer")
    reason = "Sluice reads the model's own config. model.config takes changes to it"
    file.apply([Rule(Verdict.NO_EQUAL, "base_model_config", reason, (file["base_model"].value,))])
    changes = file.first("overrides_of_model_config", "model_config")
    if changes.is_on:
        changes.use({"model.config": dict(changes.section().content)})


def _read_training(file: Section, ranks: int) -> None:
    context = file.first("context_parallel_size", "sequence_parallel_degree")
    for key in (context, file["tensor_parallel_size"]):
        if ranks % key.count():
            key.refuse(f"it does not divide {ranks} rank(s). Give the run's own with --ranks")
            continue
        ranks //= key.count()
        if key is context and key.count() > 1:
            key.copy_number("train.sequence_parallel")
        else:
            key.use({}, "the ranks that share rows count once in train.global_batch")
    batch = file["batch_size"]
    if batch.is_given and not file["gradient_accumulation_steps"].is_given:
        steps = max(1, batch.count() // file["per_device_train_batch_size"].count())
        defaults = DEFAULTS | {"gradient_accumulation_steps": steps}
        file = Section(file.account, file.content, defaults=defaults, spellings=SPELLINGS)
        batch.use({}, "a factor of train.global_batch")
    else:
        batch.pass_over("gradient_accumulation_steps decides")
    training.read_training(file, ranks)
    training.read_floor(file["cosine_min_lr_ratio"])

    settings, warmup = file.account.settings, file["warmup_steps"]
    if "schedule.warmup_steps" in settings or file["lr_scheduler_type"].word() == "constant":
        return
    if steps := settings.get("train.steps", 0):
        warmup.use({"schedule.warmup_steps": min(int(0.03 * steps), 100)})
    else:
        warmup.differ("though axolotl stops at 100 steps", {"schedule.warmup_steps": 0.03})


def _read_objective(file: Section) -> None:
    kind = file["rl"]
    steps = {"gradient_accumulation_steps": file["gradient_accumulation_steps"].value}
    trl = file["trl"].section(GRPO_DEFAULTS | steps)
    if kind.word() == "grpo":
        kind.use({"objective.type": "grpo"})
        objectives.read_grpo(trl)
        sources.read_template_args(trl)
        trl.apply(objectives.RULES)
        return
    if kind.word() in ("dpo", "ipo", "kto", "orpo", "simpo"):
        beta = file.first("rl_beta", "dpo_beta", "orpo_alpha")
        chooser, loss = kind, kind.word().replace("dpo", "sigmoid")
        if loss == "sigmoid" and file["dpo_loss_type"].is_on:
            kind.use({"objective.type": "dpo"})
            chooser, loss = file["dpo_loss_type"], "+".join(file["dpo_loss_type"].names())
        objectives.read_preferences(
            file, chooser, loss, trl["beta"] if trl["beta"].is_given else beta
        )
    elif kind.is_on:
        kind.refuse("Sluice has dpo, ipo, kto, orpo, simpo and grpo")
    else:
        kind.pass_over("it is off")
    trl.pass_over("*", "it is for GRPO")


def _read_tokens(file: Section) -> None:
    special = file["special_tokens"].section()
    sources.read_end_token(special["eos_token"])
    for key in (special["additional_special_tokens"], file["tokens"]):
        if isinstance(key.value, dict):
            key.refuse("expected a list of tokens. bos_token and its like go in special_tokens")
        else:
            sources.add_tokens(key, key.names())
    special.pass_over("pad_token", "rows are never padded")
    special.apply([Rule(Verdict.NOT_FOLLOWED, "bos_token unk_token", "the tokenizer's own stands")])


def _read_adapter(file: Section) -> None:
    adapter, start = file["adapter"], file["lora_model_dir"]
    if not adapter.is_on:
        adapters.read_no_lora(file, adapter)
        file.pass_over("lora_model_dir merge_lora", "there are no adapters")
    elif adapter.word() not in ("lora", "qlora"):
        adapter.refuse("Sluice's adapters are lora and qlora")
    else:
        if file["lora_target_linear"].flag() and not start.is_on:
            file["lora_target_linear"].use({"lora.targets": "all-linear"})
        adapters.read_lora(file, adapter, start)
        _copy_if_on(file["peft_trainable_token_indices"], "lora.train_tokens")
        _copy_if_on(file["merge_lora"], "export.merge_lora")
    adapters.read_bitsandbytes(file)


def _copy_if_on(key: Key, name: str) -> None:
    if key.is_on:
        key.use({name: key.value})
    else:
        key.pass_over("it is off")


def _read_trackers(file: Section) -> None:
    """A project's name turns its tracker on."""
    names = {
        "wandb": ("use_wandb", "wandb_project", "wandb_name"),
        "mlflow": ("use_mlflow", "mlflow_experiment_name", "mlflow_run_name"),
    }
    trackers = [it for it, keys in names.items() if file[keys[0]].is_on or file[keys[1]].is_on]
    if file["wandb_mode"].word() == "disabled":
        trackers = [it for it in trackers if it != "wandb"]
    if trackers:
        file.account.settings["track.to"] = trackers
    for tracker, (switch, project, name) in names.items():
        if tracker not in trackers:
            file.pass_over(f"{switch} {tracker}_*", "that tracker is off")
            continue
        file[switch].use({}, f"track.to has {tracker}")
        for key, ours in ((file[project], "track.project"), (file[name], "track.name")):
            if ours in file.account.settings:
                key.differ(f"both trackers get the same {ours}")
            else:
                key.copy_text(ours)
