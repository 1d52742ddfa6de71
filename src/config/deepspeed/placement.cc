// The keys that say where things rest, and how they get there.
#include <algorithm>
#include <map>

#include "src/config/deepspeed/rules.h"

namespace sluice::config::deepspeed {
namespace {

struct Offload {
  std::string block;
  std::string setting;
  std::string old_switch;  // from before there was a block
  std::string if_none;
};

// Returns the key that decided the setting, if one did.
std::optional<std::string> take_tier(Translation& file, const Offload& offload) {
  const std::map<std::string, std::string> tiers{
      {"none", offload.if_none}, {"cpu", "host"}, {"nvme", "nvme"}};
  std::string key = offload.block + ".device";
  std::optional<std::string> device = file.literal(key, codec::text());
  if (device && !tiers.contains(*device)) file.refuse(key, "; expected none, cpu or nvme");
  file.leave(key, offload.setting);

  if (file.is_on(offload.old_switch) && !device) {
    key = offload.old_switch;
    device = "cpu";
  } else {
    file.note(offload.old_switch, Verdict::kNotNeeded, device ? key + " decides" : "it is off");
  }
  if (!device || !file.set(key, offload.setting, tiers.at(*device))) return std::nullopt;
  return key;
}

void take_optimizer_tier(Translation& file, const Offload& offload) {
  const std::string ratio = offload.block + ".ratio";
  if (file.literal(ratio, codec::number({.max = 1})).value_or(1) < 1) {
    const char* reason = "the planner keeps on the GPU as much of the optimizer as fits";
    file.note(ratio, Verdict::kNotFollowed, reason);
    file.note(offload.block + ".device", Verdict::kNotNeeded, reason);
    return;
  }
  file.note(ratio, Verdict::kNotNeeded, "all of the optimizer goes where its device says");
  // In DeepSpeed the gradients go where the optimizer is.
  if (const std::optional<std::string> key = take_tier(file, offload)) {
    file.set(*key, "memory.gradients", file.value_of(offload.setting));
  }
}

void take_paths(Translation& file, const std::vector<Offload>& offloads) {
  std::vector<std::string> keys;
  std::vector<std::string> paths;
  for (const Offload& offload : offloads) {
    const std::string key = offload.block + ".nvme_path";
    const bool swaps = file.literal(offload.block + ".device", codec::text()) == "nvme" ||
                       file.value_of(offload.setting) == "nvme";
    file.note(key, Verdict::kNotNeeded, "the device is not nvme");
    if (!swaps) continue;
    file.leave(key, "memory.nvme_paths");
    const std::optional<std::string> path = file.literal(key, codec::text());
    if (path) keys.push_back(key);
    if (path && std::ranges::count(paths, *path) == 0) paths.push_back(*path);
  }
  for (const std::string& key : keys) file.set(key, "memory.nvme_paths", paths);
}

}  // namespace

void take_placement(Translation& file) {
  constexpr const char* kStage = "zero_optimization.stage";
  const bool third = file.literal(kStage, codec::integer(0, 3)) == 3;
  for (const char* key : {kStage, "zero_optimization"}) {  // the block was once a switch
    file.note(key, third ? Verdict::kUsed : Verdict::kNotNeeded,
              third ? "weights, gradients and optimizer state are sharded"
                    : "stage 3 is used, which trains the same model in less memory");
  }

  const Offload optimizer{"zero_optimization.offload_optimizer", "memory.optimizer",
                          "zero_optimization.cpu_offload", "device"};
  const Offload weights{"zero_optimization.offload_param", "memory.weights",
                        "zero_optimization.cpu_offload_param", "device"};
  // The block is Ratel's. Activations that are not offloaded may still be recomputed.
  const Offload activations{"zero_optimization.offload_act", "memory.activations",
                            "activation_checkpointing.cpu_checkpointing", "auto"};
  take_optimizer_tier(file, optimizer);
  take_tier(file, weights);
  take_tier(file, activations);
  take_paths(file, {optimizer, weights, activations});

  file.copy("aio.block_size", "memory.nvme_block_size");
  file.copy("aio.queue_depth", "memory.nvme_queue_depth");
}

}  // namespace sluice::config::deepspeed
