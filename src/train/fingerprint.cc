// These checksums are part of the checkpoint format: the same content must always give the same
// one.
#include "sluice/train/fingerprint.h"

#include <algorithm>
#include <array>
#include <string_view>

#include "sluice/core/fields.h"
#include "sluice/train/batches.h"

namespace sluice {
namespace {

// Free to change between the parts of a run. A name that ends in a dot is a whole section.
constexpr auto kFree = std::to_array<std::string_view>({"output",
                                                        "data.eval",
                                                        "data.cache",
                                                        "train.device",
                                                        "train.micro_batch",
                                                        "train.sweep",
                                                        "train.generation_batch",
                                                        "train.sequence_parallel",
                                                        "objective.reward_timeout",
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
                                                        "export."});

Json settings_of(Config config) {
  Json settings = Json::object();
  const Fields fields = config.fields();
  for (const Fields::Field& field : fields.all()) {
    const auto covers = [&](std::string_view name) {
      return name.ends_with('.') ? field.key.starts_with(name) : field.key == name;
    };
    if (std::ranges::none_of(kFree, covers)) settings[field.key] = field.write();
  }
  return settings;
}

std::string model_checksum(const Preparation& ready) {
  const std::string config = to_text(ready.origin.config);
  const bool random = !ready.source.weights && ready.source.adapters.empty();
  return random ? Checksum::to_hex(Checksum::of(config)) : ready.weights->checksum(config);
}

uint64_t files_checksum(FolderContent files) {
  Checksum checksum;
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

// The sum of a checksum for each row, so that the ranks can share the reading.
uint64_t data_checksum(const Dataset& dataset, World& world) {
  const Share share(dataset.counts().rows, world.rank(), world.size());
  uint64_t sum = 0;
  world.together([&] {
    for (int64_t index = share.first; index < share.end; ++index) {
      Row row = dataset.row(index);
      Checksum checksum;
      checksum.add({&index, 1, DType::kInt64});
      for (std::vector<int32_t>* part : {&row.tokens, &row.targets, &row.segment_lengths}) {
        checksum.add({part->data(), std::ssize(*part), DType::kInt32});
      }
      sum += checksum.value();
    }
  });
  uint64_t total = 0;
  for (const uint64_t part : world.all_gather(sum)) total += part;
  return total;
}

Json fingerprint_of(const Preparation& ready) {
  Json fingerprint = settings_of(ready.config);
  fingerprint["data.sequence_length"] = ready.layout().sequence_length;
  fingerprint["model.path"] =
      ready.world.on_first_rank([&] { return "content " + model_checksum(ready); });
  const std::string tokenizer = ready.world.on_first_rank([&] {
    const FolderContent& files = ready.origin.tokenizer;
    return files.empty() ? "auto" : "content " + Checksum::to_hex(files_checksum(files));
  });
  fingerprint["model.tokenizer"] = tokenizer;
  if (!ready.config.train.precision) {
    fingerprint["train.precision"] = str("auto: ", name_of(ready.layout().precision));
  }
  if (!ready.has_random_data()) {
    fingerprint["data.train"] =
        "content " + Checksum::to_hex(data_checksum(*ready.corpus.train, ready.world));
  }
  return fingerprint;
}

std::vector<std::string> changed_keys(const Json& earlier, const Json& now) {
  const Json defaults = settings_of({});
  std::vector<std::string> keys;
  for (const auto& [key, value] : now.items()) {
    const Json& was = (earlier.contains(key) ? earlier : defaults)[key];
    if (key == "train.precision" ? !same_precision(was, value) : was != value) keys.push_back(key);
  }
  return keys;
}

void require_same_run(const Json& earlier, const Json& now, const Config& config,
                      const std::string& source) {
  std::vector<std::string> keys = changed_keys(earlier, now);
  std::string lines;
  for (const std::string& key : keys) {
    if (std::ranges::count(config.checkpoint.allow_changes, key) > 0) continue;
    lines +=
        str("\n  ", key, " was ", earlier.contains(key) ? to_text(earlier[key]) : "the default",
            ", and is now ", to_text(now[key]));
  }
  if (lines.empty()) return;
  throw InputError(source, " is of a run with other settings:", lines,
                   "\nName another output, or to ",
                   "go on regardless set checkpoint.allow_changes='", to_text(keys), "'");
}

}  // namespace sluice
