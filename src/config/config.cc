#include "src/config/config.h"

#include <algorithm>
#include <set>
#include <utility>

#include "core/fields.h"
#include "sluice/core/error.h"
#include "src/config/config_file.h"
#include "src/config/deepspeed/read.h"
#include "src/config/other_names.h"
#include "src/plan/mesh.h"

namespace sluice::config {
namespace {

constexpr int64_t kMaxRows = int64_t{1} << 24U;
constexpr int64_t kMaxSteps = 1'000'000'000;

// Adds `key`, and the dotted keys within `value`.
// NOLINTNEXTLINE(misc-no-recursion): as deep as sections nest
void collect_keys(const std::string& key, const Json& value, std::set<std::string>& keys) {
  keys.insert(key);
  if (!value.is_object()) return;
  for (const auto& [name, member] : value.items()) collect_keys(str(key, ".", name), member, keys);
}

// What the user has set, be it to its default.
std::set<std::string> given_keys(const Json& content, const std::vector<std::string>& overrides) {
  std::set<std::string> keys;
  for (const auto& [key, value] : content.items()) collect_keys(key, value, keys);
  for (const std::string& assignment : overrides) {
    const size_t equals = assignment.find('=');
    const Json value =
        Json::parse(assignment.substr(equals + 1), nullptr, /*allow_exceptions=*/false);
    collect_keys(assignment.substr(0, equals), value, keys);
  }
  return keys;
}

Json content_of(const std::filesystem::path& file) {
  return file.empty() ? Json::object() : read_config_file(file);
}

Codec<double> steps_or_share() {
  const auto read = [](const Json& json) -> std::optional<double> {
    if (codec::integer(1, kMaxSteps).read(json)) return json.get<double>();
    return codec::number({.max = 1, .excludes_min = true}).read(json);
  };
  return {"a number of steps, or a share of the run below 1", read,
          [](double value) { return value < 1 ? Json(value) : Json(static_cast<int64_t>(value)); }};
}

Codec<std::vector<Tracker>> trackers() {
  const auto read = [](const Json& json) -> std::optional<std::vector<Tracker>> {
    const auto listed = codec::list_of(codec::choice<Tracker>(), "").read(json);
    if (!listed) return std::nullopt;
    const std::set each(listed->begin(), listed->end());
    return std::vector(each.begin(), each.end());
  };
  const auto write = [](const std::vector<Tracker>& all) {
    Json names = Json::array();
    for (const Tracker tracker : all) names.push_back(name_of(tracker));
    return names;
  };
  return {"wandb, mlflow, or a list of them", read, write};
}

void validate_evaluation(const Config& config) {
  const auto require_data_if = [&](bool is_set, const char* setting) {
    if (!is_set || config.data.eval.given()) return;
    throw InputError(setting, ", but data.eval is not. Give it files, or a share of the training ",
                     "data such as 0.02");
  };
  require_data_if(config.train.eval_every && config.samples.prompts.empty(),
                  "train.eval_every is set");
  require_data_if(config.train.patience.has_value(), "train.patience is set");
  require_data_if(config.exported.which == ExportedStep::kBest, "export.which is set to best");
  if (config.train.patience && !config.train.eval_every) {
    throw InputError("train.patience counts evaluations, but train.eval_every is not set. Set it");
  }
  const auto has_weight = [](const data::DataSource& it) { return it.weight.has_value(); };
  if (std::ranges::any_of(config.data.eval.sources, has_weight)) {
    throw InputError("data.eval has a weight, but an evaluation takes every row once. Remove it");
  }
}

void validate(const Config& config) {
  if (!config.model.path && !(config.lora.enabled && config.lora.start_from)) {
    throw InputError("model.path is not set; expected a hub name, a Hugging Face folder or a ",
                     "config.json");
  }
  if (config.model.quantize && !config.lora.enabled) {
    throw InputError(
        "model.quantize is set, but only frozen weights can be quantized. Add lora={} ",
        "to train adapters, or remove it to train all weights");
  }
  if (!config.model.freeze.empty() && config.lora.enabled) {
    throw InputError("model.freeze is set, but LoRA freezes all of the model. Remove one of them");
  }
  if (config.train.steps && config.train.epochs) {
    throw InputError("train.steps and train.epochs are both set. Keep one of them");
  }
  validate_evaluation(config);
  config.optimizer.overlap_for(config.train.precision == Precision::kFp16);
  config.scaler.validate();
  config.schedule.validate(config.optimizer.lr);
  config.memory.validate();
  config.objective.validate(config.train.global_batch, config.lora.starts_as_base());
  if (config.objective.type != objectives::ObjectiveType::kLm && config.data.pack == true) {
    throw InputError("data.pack is true, but under objective.type=", name_of(config.objective.type),
                     " a row is one record, and none is ever padded. Remove the key");
  }
  if (config.objective.loss() == objectives::Loss::kKto &&
      config.data.train_on == data::TrainOn::kAll) {
    throw InputError("data.train_on is all, but KTO must tell a prompt from its answer. Remove it");
  }
}

}  // namespace

void ModelSettings::declare(Fields& fields) {
  fields.add("model.path", path, codec::or_null(codec::text()),
             "A hub name, a Hugging Face or PEFT folder, a checkpoint, or a config.json for random "
             "weights");
  fields.add("model.tokenizer", tokenizer, codec::or_auto(codec::text()),
             "The model's own (auto), a path or hub name, or bytes");
  fields.add("model.dropout", dropout,
             codec::or_auto(codec::number({.max = 1, .excludes_max = true})),
             "Replaces all of the model's dropout probabilities");
  fields.add("model.quantize", quantize,
             codec::or_null(
                 codec::choice<formats::Packing>({formats::Packing::kNf4, formats::Packing::kFp8})),
             "Under LoRA, rounds the frozen projections to this format as they are loaded");
  fields.add("model.implementation", implementation,
             codec::or_auto(codec::choice<models::Implementation>()),
             "Whose layers run; auto is native for a built-in family");
  fields.add("model.freeze", freeze, codec::list_of(codec::text(), "a pattern, or a list of them"),
             "The parameters not to train, such as embed_tokens, layers.0 or visual");
  fields.add("model.add_tokens", add_tokens,
             codec::list_of(codec::text(), "a token, or a list of them"),
             "Special tokens to add; the embedding and the head grow if they must");
  fields.add("model.config", config, codec::object(),
             "Merged into the model's config and exported, such as RoPE for a longer context");
}

void TrainSettings::declare(Fields& fields) {
  const auto step_count = codec::or_null(codec::integer(1, kMaxSteps));
  fields.add("train.steps", steps, step_count, "How many steps to train");
  fields.add("train.epochs", epochs,
             codec::or_null(codec::number({.max = 1e6, .excludes_min = true})),
             "How many passes over the data, instead; one if neither is set");
  fields.add("train.global_batch", global_batch, codec::integer(1, kMaxRows),
             "Rows in a step, over all ranks; it need not divide by anything");
  fields.add("train.micro_batch", micro_batch, codec::or_auto(codec::integer(1, kMaxRows)),
             "Rows that pass through a block together; auto leaves that to train.micro_tokens");
  fields.add("train.micro_tokens", micro_tokens, codec::or_auto(codec::integer(1, kGiB)),
             "Tokens that pass through a block together; a longer row goes alone");
  fields.add("train.sweep", sweep, codec::or_auto(codec::integer(1, plan::kMaxSweep)),
             "Micro-batches that share one gather of each unit");
  fields.add("train.generation_batch", generation_batch,
             codec::or_auto(codec::integer(1, kMaxRows)),
             "Sequences that a rank generates at once; auto follows the room for their cache");
  fields.add("train.sequence_parallel", sequence_parallel, codec::integer(1, 4096),
             "Ranks that share each row; it must divide the ranks and the model's heads");
  fields.add("train.shard_ranks", shard_ranks, codec::or_auto(codec::integer(1, plan::kMaxRanks)),
             "Ranks that share one copy of the state; the copies are replicas");
  fields.add("train.expert_parallel", expert_parallel, codec::integer(1, 4096),
             "Ranks among which a layer's experts are divided; it must divide train.shard_ranks");
  fields.add("train.device", device, codec::or_auto(codec::choice<DeviceKind>()),
             "What to compute on; auto is the GPU wherever there is one, even if it then fails");
  fields.add(
      "train.precision", precision, codec::or_auto(codec::choice<Precision>()),
      "The type of weights and activations; auto is bf16 on a GPU and fp32 on the CPU. fp8 is bf16 "
      "with the layers' GEMMs in fp8");
  fields.add("train.seed", seed, codec::seed(),
             "Decides the data's order, dropout, and random weights");
  fields.add("train.deterministic", deterministic, codec::boolean(),
             "The same bits from every run on a GPU, with slower attention");
  fields.add(
      "train.eval_every", eval_every, codec::or_null(steps_or_share()),
      "How often to evaluate; there is always one evaluation at the start and one at the end");
  fields.add("train.patience", patience, step_count,
             "Ends the run after this many evaluations in a row that are no better than the best");
  fields.add("train.stop_after", stop_after, step_count,
             "Saves and exits after this step; the schedule still spans the whole run");
  fields.add("train.max_time", max_time, codec::or_null(codec::duration()),
             "Saves and exits with status 75 within this time of the start");
  fields.add("train.timeout", timeout, codec::duration(),
             "The longest wait for a rank that shows no progress");
  fields.add("train.trace_steps", trace_steps, codec::integer(0, 1000),
             "Writes a Chrome trace of this many first steps to the output's trace folder");
}

void ExportSettings::declare(Fields& fields) {
  fields.add("export.at_end", at_end, codec::boolean(),
             "Writes the trained model to the output's model folder");
  fields.add("export.which", which, codec::choice<ExportedStep>(),
             "The last step's weights, or those that did best on data.eval");
  fields.add("export.dtype", dtype,
             codec::or_auto(codec::choice<DType>({DType::kFp32, DType::kBf16, DType::kFp16})),
             "The type of the exported weights; auto is the training precision");
  fields.add(
      "export.merge_lora", merge_lora, codec::boolean(),
      "Under LoRA, writes a whole model with the adapters merged in, not the adapters alone");
}

void TrackSettings::declare(Fields& fields) {
  fields.add("track.to", to, trackers(), "The trackers that get the run's settings and metrics");
  fields.add("track.project", project, codec::text(), "W&B's project, or MLflow's experiment");
  fields.add("track.name", name, codec::or_auto(codec::text()),
             "The run's name there; auto is the output folder's");
}

Config Config::load(const std::filesystem::path& file, const std::vector<std::string>& overrides,
                    int ranks) {
  Config config;
  if (!file.empty()) config.output = "runs/" + file.stem().string();
  Fields fields = config.fields();
  const Json content = content_of(file);
  fields.read(content, str(file));

  std::set<std::string> overridden;
  for (const std::string& assignment : overrides)
    overridden.insert(fields.apply_override(assignment));
  const bool by_steps = overridden.contains("train.steps") && config.train.steps;
  const bool by_epochs = overridden.contains("train.epochs") && config.train.epochs;
  if (by_steps && !by_epochs) config.train.epochs.reset();
  if (by_epochs && !by_steps) config.train.steps.reset();
  const std::set<std::string> given = given_keys(content, overrides);
  // Preferences and rewards move a model that is already tuned, and so take smaller steps.
  constexpr double kAlignmentLr = 1e-6;
  const bool lowers_lr =
      config.objective.type != objectives::ObjectiveType::kLm && !given.contains("optimizer.lr");
  if (lowers_lr) config.optimizer.lr = kAlignmentLr;
  if (const auto path = std::exchange(config.deepspeed_file, std::nullopt)) {
    config.deepspeed = deepspeed::read(*path, ranks, given, fields);
  }
  config.has_objectives_lr = lowers_lr && config.optimizer.lr == kAlignmentLr;
  validate(config);
  for (const std::string& key : config.checkpoint.allow_changes) {
    std::vector<std::string> known;
    for (const Fields::Field& field : fields.all()) known.push_back(field.key);
    if (std::ranges::count(known, key) > 0) continue;
    const std::optional<std::string> guess = nearest(key.substr(0, 200), known);
    throw InputError("checkpoint.allow_changes lists \"", key, "\", which is not a key",
                     guess ? str(". Did you mean ", *guess, "?") : "");
  }
  return config;
}

Config Config::load_model_settings(const std::filesystem::path& file,
                                   const std::vector<std::string>& overrides) {
  Config config;
  Fields fields = config.fields();
  fields.read(content_of(file), str(file));
  for (const std::string& assignment : overrides) fields.apply_override(assignment);
  if (!config.model.path) validate(config);
  return config;
}

Config Config::for_generating(const std::string& model, const std::vector<std::string>& overrides) {
  const std::vector<std::string> useful{
      "model.tokenizer",        "data.format",        "data.columns",
      "data.chat_template",     "data.template_args", "data.template_date",
      "data.leave_out",         "train.device",       "train.precision",
      "train.generation_batch", "train.timeout",      "memory.weights",
      "memory.device_budget",   "memory.host_budget", "memory.nvme_",
      "model.implementation"};
  Config config;
  config.model.path = model;
  config.train.global_batch = 1;
  Fields fields = config.fields();
  for (const std::string& assignment : overrides) {
    const std::string key = fields.apply_override(assignment);
    if (std::ranges::any_of(useful, [&](const auto& it) { return key.starts_with(it); })) continue;
    throw InputError(key, " has no bearing on `sluice generate`, which takes ", join(useful), "*");
  }
  config.memory.validate();
  return config;
}

Config Config::for_module(const Json& settings) {
  const std::vector<std::string> followed{
      "optimizer.",  "scaler.",       "memory.",           "train.device",    "train.precision",
      "train.sweep", "train.timeout", "train.shard_ranks", "checkpoint.keep", "export.dtype"};
  Config config;
  Fields fields = config.fields();
  fields.read(settings, "the settings");
  const std::set<std::string> given = given_keys(settings, {});
  for (const Fields::Field& field : fields.all()) {
    const auto covers = [&](const std::string& it) { return field.key.starts_with(it); };
    if (!given.contains(field.key) || std::ranges::any_of(followed, covers)) continue;
    throw InputError(field.key, " has no bearing on sluice.shard(), where the program has its own ",
                     "model, data and loop. It takes the keys that begin with ", join(followed));
  }
  if (config.train.precision == Precision::kFp8) {
    throw InputError("train.precision=fp8 needs Sluice's native layers. Use bf16");
  }
  config.optimizer.overlap_for(config.train.precision == Precision::kFp16);
  config.scaler.validate();
  config.memory.validate();
  return config;
}

Fields Config::fields() {
  Fields all;
  all.add("output", output, codec::text(), "The run's folder; NAME is the config file's");
  model.declare(all);
  data.declare(all);
  train.declare(all);
  optimizer.declare(all);
  schedule.declare(all);
  scaler.declare(all);
  memory.declare(all);
  checkpoint.declare(all);
  exported.declare(all);
  lora.declare(all);
  objective.declare(all);
  samples.declare(all);
  track.declare(all);
  all.explain_unknown_keys(hint_for);
  all.add("deepspeed", deepspeed_file, codec::or_null(codec::text()),
          "A DeepSpeed or Ratel JSON file, for the settings that are not given here");
  return all;
}

Json Config::to_json() const { return Config(*this).fields().to_json(); }

void Config::require_utf8() const {
  Config copy = *this;
  const Fields all = copy.fields();
  for (const Fields::Field& field : all.all()) {
    if (Json::parse(to_text(field.write())) == field.write()) continue;
    throw InputError(field.key, " is ", to_text(field.write()), ", which is not UTF-8, so the ",
                     "run's config.json could not hold it. Rename the file, or give a link to it");
  }
}

plan::PlanRequest Config::plan_request() const {
  const bool rolls_out = objective.type == objectives::ObjectiveType::kGrpo;
  const int64_t sequences =
      std::max(rolls_out ? train.global_batch : 0, std::ssize(samples.prompts));
  return {train.global_batch,
          train.micro_batch,
          train.sweep,
          optimizer.overlap_for(train.precision == Precision::kFp16),
          memory,
          {sequences, train.generation_batch, /*is_frequent=*/rolls_out},
          train.micro_tokens,
          /*data=*/std::nullopt,
          train.shard_ranks};
}

int64_t Config::rows_per_batch() const {
  return train.global_batch /
         (objective.type == objectives::ObjectiveType::kGrpo ? objective.group_size : 1);
}

}  // namespace sluice::config
