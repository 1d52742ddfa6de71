#include "src/config/other_names.h"

#include <array>
#include <string_view>

#include "sluice/core/text.h"

namespace sluice::config {
namespace {

struct OtherNames {
  std::string_view ours;
  // With spaces between them. One with a dot is only theirs within that section.
  std::string_view theirs;
  std::string_view note = {};  // where the values differ too
};

constexpr auto kOtherNames = std::to_array<OtherNames>({
    {"output", "output_dir"},
    {"model.path", "base_model model_name_or_path model_name model_id model.name"},
    {"model.tokenizer", "tokenizer_config tokenizer_name tokenizer_name_or_path"},
    {"model.quantize", "load_in_4bit load_in_8bit quantization_bit bnb_4bit_quant_type",
     "nf4 or fp8"},
    {"model.add_tokens", "add_tokens add_special_tokens new_special_tokens special_tokens"},
    {"model.config", "overrides_of_model_config model_config rope_scaling"},
    {"model.freeze", "unfrozen_parameters freeze_trainable_layers freeze_vision_tower",
     "the parameters that are not trained"},
    {"data.train",
     "datasets dataset dataset_name dataset_mixture pretraining_dataset train_file "
     "train_dataset data_files data.path"},
    {"data.eval", "val_set_size val_size test_datasets eval_dataset validation_file"},
    {"data.columns", "dataset_text_field field_messages text_column"},
    {"data.chat_template", "template chat_template chat_template_jinja chat_template_path"},
    {"data.template_args", "chat_template_kwargs enable_thinking"},
    {"data.train_on",
     "train_on_inputs train_on_prompt mask_history roles_to_train "
     "assistant_only_loss completion_only_loss",
     "assistant, last or all"},
    {"data.overlong", "excess_length_strategy truncation_mode"},
    {"data.cache", "dataset_prepared_path tokenized_path"},
    {"data.sequence_length",
     "sequence_len cutoff_len max_length max_seq_length max_seq_len "
     "block_size model_max_length"},
    {"data.pack", "sample_packing packing neat_packing"},
    {"train.steps", "max_steps"},
    {"train.epochs", "num_epochs num_train_epochs"},
    {"train.global_batch",
     "per_device_train_batch_size gradient_accumulation_steps batch_size "
     "train_batch_size",
     "the rows of a whole step: batch per device x accumulation steps x ranks"},
    {"train.micro_batch", "micro_batch_size"},
    {"train.sequence_parallel", "context_parallel_size sequence_parallel_degree"},
    {"train.precision", "bf16 fp16 fp8 mixed_precision torch_dtype", "such as bf16"},
    {"train.seed", "seed data_seed"},
    {"train.eval_every", "eval_steps evals_per_epoch eval_strategy evaluation_strategy",
     "in steps, or as a share of the run"},
    {"train.patience", "early_stopping_patience early_stopping_steps"},
    {"train.timeout", "ddp_timeout", "such as \"30m\""},
    {"optimizer.type", "optim optimizer.name"},
    {"optimizer.lr", "learning_rate"},
    {"optimizer.betas", "adam_beta1 adam_beta2", "a list of both"},
    {"optimizer.eps", "adam_epsilon"},
    {"optimizer.weight_decay", "weight_decay"},
    {"optimizer.clip_norm", "max_grad_norm gradient_clipping"},
    {"schedule.type", "lr_scheduler lr_scheduler_type"},
    {"schedule.warmup_steps", "warmup_steps warmup_ratio", "where a value below 1 is a share"},
    {"schedule.min_lr", "cosine_min_lr_ratio min_lr_rate", "a rate and not a ratio"},
    {"memory.activations", "gradient_checkpointing activation_offloading",
     "which Sluice chooses unless you set it"},
    {"checkpoint.every", "save_steps saves_per_epoch save_strategy", "in steps or as a time"},
    {"checkpoint.keep", "save_total_limit"},
    {"checkpoint.resume", "resume_from_checkpoint auto_resume_from_checkpoints"},
    {"export.which", "load_best_model_at_end", "last or best"},
    {"export.merge_lora", "merge_lora"},
    {"lora", "adapter use_peft finetuning_type peft_config", "a section that {} turns on"},
    {"lora.rank", "lora_r lora_rank lora.r"},
    {"lora.alpha", "lora_alpha"},
    {"lora.dropout", "lora_dropout"},
    {"lora.targets", "lora_target_modules lora_target lora_target_linear target_modules"},
    {"lora.train_also", "lora_modules_to_save modules_to_save additional_target"},
    {"lora.rslora", "use_rslora peft_use_rslora"},
    {"lora.start_from", "lora_model_dir adapter_name_or_path"},
    {"objective.type", "rl stage", "lm, dpo or grpo"},
    {"objective.loss", "loss_type pref_loss"},
    {"objective.beta", "rl_beta dpo_beta pref_beta"},
    {"objective.label_smoothing", "dpo_label_smoothing"},
    {"objective.router_loss", "router_aux_loss_coef moe_aux_loss_coef"},
    {"objective.group_size", "num_generations"},
    {"objective.updates_per_rollout", "num_iterations"},
    {"objective.clip_eps", "objective.epsilon"},
    {"objective.clip_eps_high", "epsilon_high"},
    {"objective.reward", "reward_funcs"},
    {"objective.max_new_tokens", "max_completion_length"},
    {"track.to", "report_to use_wandb use_mlflow"},
    {"track.project", "wandb_project mlflow_experiment_name"},
    {"track.name", "run_name wandb_name mlflow_run_name"},
});

}  // namespace

std::optional<std::string> hint_for(const std::string& key) {
  const std::string name = key.substr(key.rfind('.') + 1);
  for (const auto& [ours, theirs, note] : kOtherNames) {
    const std::string words = str(" ", theirs, " ");
    const auto lists = [&](const std::string& word) {
      return word.find(' ') == std::string::npos &&
             words.find(str(" ", word, " ")) != std::string::npos;
    };
    if (!lists(key) && !lists(name)) continue;
    return str("In Sluice that is ", ours, note.empty() ? "" : ", ", note,
               name == key ? ". `sluice convert FILE` translates a whole file of axolotl, "
                             "LLaMA-Factory or TRL"
                           : "");
  }
  return std::nullopt;
}

}  // namespace sluice::config
