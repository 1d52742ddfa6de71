// The checksums in this file are part of the checkpoint format: the same content must always give
// the same one.
#include "src/train/fingerprint.h"

#include <algorithm>
#include <array>
#include <string_view>

#include "core/fields.h"

namespace sluice::train {
namespace {

// Free to change between the parts of a run. A name that ends in a dot is a whole section.
constexpr auto kFree = std::to_array<std::string_view>({"output",
                                                        "model.implementation",
                                                        "data.eval",
                                                        "data.cache",
                                                        "train.device",
                                                        "train.micro_batch",
                                                        "train.micro_tokens",
                                                        "train.sweep",
                                                        "train.generation_batch",
                                                        "train.sequence_parallel",
                                                        "train.shard_ranks",
                                                        "train.expert_parallel",
                                                        "objective.reward_timeout",
                                                        "objective.reward_secrets",
                                                        "objective.log_completions",
                                                        "samples.",
                                                        "train.deterministic",
                                                        "train.eval_every",
                                                        "train.stop_after",
                                                        "train.max_time",
                                                        "train.timeout",
                                                        "train.trace_steps",
                                                        "optimizer.overlap",
                                                        "memory.",
                                                        "checkpoint.",
                                                        "export.",
                                                        "track."});

// Whatever these change shows in the checksum of data.train. So they are not compared.
constexpr auto kShownByData = std::to_array<std::string_view>(
    {"data.overlong", "data.skip_bad_records", "data.template_date", "data.leave_out"});

// What a fingerprint of version 0.1.0 means in today's keys.
Json migrated(Json fingerprint) {
  if (!is_of_first_release(fingerprint)) return fingerprint;
  fingerprint["data.skip_bad_records"] = true;
  if (fingerprint["data.overlong"] == "auto") fingerprint["data.overlong"] = "drop";
  if (fingerprint.value("objective.type", Json()) == "grpo") fingerprint["objective.loss"] = "dapo";
  if (fingerprint["lora"].is_object()) fingerprint["lora.train_tokens"] = Json::array();
  // Its checksum covered the saved chat template, which is written in another way now.
  if (fingerprint["model.tokenizer"] != "auto") fingerprint["model.tokenizer"] = "content";
  return fingerprint;
}

bool may_change(const config::Config& config, const std::string& key) {
  return std::ranges::count(config.checkpoint.allow_changes, key) > 0;
}

Json settings_of(config::Config config) {
  Json settings = Json::object();
  config.objective.given_loss = config.objective.loss();
  const Fields fields = config.fields();
  for (const Fields::Field& field : fields.all()) {
    const auto covers = [&](std::string_view name) {
      return name.ends_with('.') ? field.key.starts_with(name) : field.key == name;
    };
    if (std::ranges::none_of(kFree, covers)) settings[field.key] = field.write();
  }
  return settings;
}

uint64_t files_checksum(FolderContent files) {
  checkpoint::Checksum checksum;
  for (auto& [name, text] : files) checksum.add({text.data(), std::ssize(text)});
  return checksum.value();
}

// `auto` follows the device, which is free to change, and stands as "auto: bf16".
bool same_precision(const Json& earlier, const Json& now) {
  if (!earlier.is_string() || !now.is_string()) return false;
  const std::string one = earlier;
  const std::string other = now;
  return one.ends_with(other) || other.ends_with(one) ||
         (one.starts_with("auto") && other.starts_with("auto"));
}

}  // namespace

bool is_of_first_release(const Json& fingerprint) {
  return !fingerprint.contains("data.skip_bad_records");
}

std::string model_identity(const Json& config, const checkpoint::InitialState& weights) {
  return "content " + weights.checksum(to_text(config));
}

std::string model_identity(const runtime::LoadedModel& model,
                           const std::optional<std::string>& base_digest) {
  const Json& config = model.origin.config;
  if (model.source.is_random())
    return "content " + checkpoint::Checksum::to_hex(checkpoint::Checksum::of(to_text(config)));
  return model_identity(config, model.weights) + (base_digest ? " " + *base_digest : "");
}

bool same_identity(const Json& one, const Json& other) {
  if (!one.is_string() || !other.is_string()) return false;
  const std::string first = one;
  const std::string second = other;
  return first.starts_with(second) || second.starts_with(first);
}

Json fingerprint_of(World& world, const Workload& work,
                    const std::optional<std::string>& base_digest) {
  Json fingerprint = settings_of(work.config);
  if (!work.rows_follow_data) fingerprint["data.sequence_length"] = work.layout().sequence_length;
  fingerprint["model.path"] =
      world.on_first_rank([&] { return model_identity(work.model, base_digest); });
  const std::string tokenizer = world.on_first_rank([&] {
    const FolderContent& files = work.model.origin.tokenizer;
    return files.empty() ? "auto"
                         : "content " + checkpoint::Checksum::to_hex(files_checksum(files));
  });
  fingerprint["model.tokenizer"] = tokenizer;
  if (!work.config.train.precision) {
    fingerprint["train.precision"] = str("auto: ", name_of(work.layout().precision));
  }
  if (!has_random_data(work.config)) {
    fingerprint["data.train"] = "content " + checkpoint::Checksum::to_hex(runtime::data_checksum(
                                                 *work.data.corpus.train, world));
  }
  if (const std::vector<double> weights = source_weights(work.config); !weights.empty()) {
    fingerprint["data.train"] =
        str(fingerprint["data.train"].get<std::string>(), ", with weights ", to_text(weights),
            " for ", to_text(work.data.corpus.train->source_rows()), " rows");
  }
  if (work.model.start) fingerprint["lora.start_from"] = "content " + work.model.start->checksum;
  return fingerprint;
}

void keep_automatic_settings(config::Config& config, const Json& earlier) {
  const Json was = migrated(earlier);
  const Json usual = settings_of({});
  const Fields fields = config.fields();
  const auto keep = [&](const std::string& key) {
    const Fields::Field& field = *std::ranges::find(fields.all(), key, &Fields::Field::key);
    if (was.contains(key) && field.write() == usual[key] && !may_change(config, key)) {
      field.read(was[key]);
    }
  };
  keep("data.sequence_length");
  keep("data.template_date");
  if (config.lora.enabled) keep("lora.train_tokens");
  // The leave to drop records holds for the records that were dropped, and not for other data.
  if (!may_change(config, "data.train")) {
    keep("data.skip_bad_records");
    if (was.value("data.overlong", Json()) == "drop") keep("data.overlong");
  }
  if (config.has_objectives_lr && was.value("optimizer.lr", Json()) == usual["optimizer.lr"] &&
      was.value("objective.type", Json()) == name_of(config.objective.type) &&
      !may_change(config, "optimizer.lr")) {
    config.optimizer.lr = usual["optimizer.lr"];
  }
}

std::vector<std::string> changed_keys(const Json& earlier, const Json& now) {
  Json before = settings_of({});
  before.update(migrated(earlier));
  std::vector<std::string> keys;
  for (const auto& [key, value] : now.items()) {
    const Json& was = before[key];
    bool is_same = was == value || std::ranges::count(kShownByData, key) > 0;
    if (key == "train.precision") is_same = same_precision(was, value);
    if (key == "model.path" || key == "model.tokenizer") is_same = same_identity(was, value);
    if (!is_same) keys.push_back(key);
  }
  return keys;
}

void require_same_run(const Json& earlier, const Json& now, const config::Config& config,
                      const std::string& source) {
  const std::vector<std::string> keys = changed_keys(earlier, now);
  if (std::ranges::count(keys, "objective.type") > 0) {
    throw InputError(source, " is of a run with other settings: objective.type was ",
                     to_text(earlier.value("objective.type", Json("lm"))), ", and is now ",
                     to_text(now["objective.type"]),
                     ". Its steps and its optimizer's state are of ",
                     "no use to another objective. To start a new run from its weights, give it ",
                     "as model.path, with a new output and no checkpoint.resume");
  }
  std::string lines;
  for (const std::string& key : keys) {
    if (may_change(config, key)) continue;
    lines +=
        str("\n  ", key, " was ", earlier.contains(key) ? to_text(earlier[key]) : "the default",
            ", and is now ", to_text(now[key]));
    if (key == "data.train" && is_of_first_release(earlier)) {
      lines +=
          ". Sluice 0.1.0 began this run, and read some kinds of data in another way, which "
          "CHANGELOG.md lists. So the files may well be the same";
    }
  }
  if (lines.empty()) return;
  throw InputError(source, " is of a run with other settings:", lines,
                   "\nName another output, or to ",
                   "go on regardless set checkpoint.allow_changes='", to_text(keys), "'");
}

}  // namespace sluice::train
