"""The keys that set nothing in Sluice, and that more than one tool has."""

from sluice._convert import monitoring
from sluice._convert.account import Verdict
from sluice._convert.keys import Rule

NOT_NEEDED = {
    "train.timeout is for a rank that shows no progress, however long its work": "ddp_timeout",
    "Sluice chooses its own kernels": (
        "attn_implementation use_flash_attention_2 flash_attn* tf32 torch_compile* *liger* "
        "use_*kernels use_cache fp8_* experts_implementation half_precision_backend *_full_eval"
    ),
    "Sluice always shards, and offloads where it must": (
        "fsdp fsdp_* ddp ddp_* local_rank world_size device_map low_cpu_mem_usage num_processes "
        "accelerator_config average_tokens_across_devices use_cpu no_cuda ray_* use_ray "
        "resources_per_worker placement_strategy master_addr master_port"
    ),
    "the planner fits activations and micro-batches to the memory": (
        "gradient_checkpointing* activation_checkpointing* activation_offloading *eval_batch_size "
        "auto_find_batch_size eval_accumulation_steps torch_empty_cache_steps"
    ),
    "Sluice tokenizes once into its own cache, on all cores": (
        "dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers "
        "dataloader_prefetch_factor dataloader_multiprocessing_context dataloader_in_order "
        "dataset_num_proc preprocessing_* overwrite_cache remove_unused_columns label_names"
    ),
    "rows are never padded": "pad_to_* pad_token padding_free padding_value length_column_name",
    "Sluice logs every step": (
        "logging_* log_level* log_on_each_node disable_tqdm debug skip_memory_metrics "
        "include_*tokens* include_for_metrics"
    ),
    "Sluice evaluates the loss if it has data for that, at the start too": (
        "do_eval eval_on_start eval_delay eval_packing eval_do_concat_batches batch_eval_metrics "
        "eval_use_gather_object prediction_loss_only metric_for_best_model greater_is_better "
        "load_best_model_at_end"
    ),
    "a checkpoint has all that a run needs to go on, and the export is in safetensors": (
        "save_only_model save_safetensors save_on_each_node enable_jit_checkpoint ignore_data_skip "
        "restore_callback_states_from_checkpoint"
    ),
    "Sluice runs no model's own code, and takes the classes from its config": (
        "trust_remote_code use_fast_tokenizer"
    ),
    "the hub's client has its own token and cache: see HF_TOKEN and HF_HOME": (
        "*hub_token hf_use_auth_token cache_dir"
    ),
    "it is for a method that the run does not use": "asft_alpha eaft_* loraplus_lr_embedding",
    "it is off": "full_determinism",
    "train.seed decides the order too": "data_seed",
}

NOT_FOLLOWED = {
    "nothing is uploaded. Use `hf upload` on the export": "push_to_hub* hub_*",
    "a run goes on from its output folder. Remove that to start again": "overwrite_output_dir",
    "the rows are shuffled whatever their lengths, since none is padded": "group_by_length",
    "an epoch's last batch is trained even if it is short": "dataloader_drop_last",
    "the data is fetched and tokenized whole before the run": "streaming dataset_streaming",
    monitoring.OTHER_TRACKER: (
        "use_swanlab swanlab_* use_comet comet_* use_trackio trackio_* project"
    ),
    "the tracker's own client takes this from its variables, such as WANDB_ENTITY": (
        "wandb_* mlflow_* hf_mlflow_*"
    ),
}

NO_EQUAL = {
    "Sluice adds no noise to embeddings": "neftune_noise_alpha noisy_embedding_alpha",
    "Sluice's loss is plain cross-entropy": "label_smoothing_factor use_dft* use_eaft* use_asft*",
    "Sluice's optimizer is AdamW, with one rate for all weights": (
        "optim_args optim_target_modules loraplus_lr_ratio"
    ),
    "Sluice trains LoRA and rsLoRA, from their usual start": "use_dora peft_use_dora pissa_init",
}


def rules_of(verdict: Verdict, table: dict[str, str]) -> tuple[Rule, ...]:
    """A table has the keys for each reason."""
    return tuple(Rule(verdict, names, reason) for reason, names in table.items())


RULES = (
    *rules_of(Verdict.NOT_NEEDED, NOT_NEEDED),
    *rules_of(Verdict.NOT_FOLLOWED, NOT_FOLLOWED),
    *rules_of(Verdict.NO_EQUAL, NO_EQUAL),
    Rule(
        Verdict.NO_EQUAL,
        "revision model_revision revision_of_model",
        "Sluice fetches the main revision. Get this one with `hf download`, and give its folder",
        ("main",),
    ),
    Rule(Verdict.NO_EQUAL, "do_train", "a config is for training; see `sluice eval`", (True,)),
    Rule(Verdict.NOT_FOLLOWED, "do_predict", "use `sluice generate` after the run"),
    Rule(Verdict.NOT_FOLLOWED, "train_sampling_strategy", "the rows are shuffled", ("random",)),
    Rule(
        Verdict.NOT_FOLLOWED,
        "bnb_4bit_quant_type quantization_type",
        "Sluice's four bits are NF4",
        ("nf4",),
    ),
    Rule(
        Verdict.NOT_NEEDED,
        "bnb_* use_bnb_nested_quant double_quantization quantization_device_map",
        "it only says how bitsandbytes stores a quantized base",
    ),
)
