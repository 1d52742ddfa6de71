#include "sluice/optim/config.h"

#include "core/fields.h"
#include "sluice/core/error.h"

namespace sluice {
namespace {

using Betas = std::array<double, 2>;

Codec<Betas> betas_codec() {
  const auto read = [](const Json& json) -> std::optional<Betas> {
    if (!json.is_array() || json.size() != 2) return std::nullopt;
    const Codec<double> beta = codec::number({.max = 1, .excludes_max = true});
    const std::optional<double> first = beta.read(json[0]);
    const std::optional<double> second = beta.read(json[1]);
    if (!first || !second) return std::nullopt;
    return Betas{*first, *second};
  };
  return {"a list of two numbers, each from 0 to below 1", read,
          [](const Betas& betas) { return Json(betas); }};
}

}  // namespace

void OptimizerConfig::declare(Fields& fields) {
  fields.add("optimizer.type", type, codec::choice<OptimizerType>(),
             "adamw shrinks the weights directly; adam adds the decay to the gradient (L2)");
  fields.add("optimizer.lr", lr, codec::number(),
             "The peak learning rate; by default 1e-6 under DPO and GRPO");
  fields.add("optimizer.betas", betas, betas_codec(),
             "How much of the first and of the second moment each step keeps");
  fields.add("optimizer.eps", eps, codec::number({.excludes_min = true}),
             "Added to the root of the second moment");
  fields.add("optimizer.weight_decay", weight_decay, codec::number(),
             "Weight decay; not applied to biases and norms");
  fields.add("optimizer.clip_norm", clip_norm, codec::number(),
             "Scales gradients down to this global norm; 0 turns clipping off");
  fields.add("optimizer.overlap", overlap, codec::or_auto(codec::choice<Overlap>()),
             "When the update runs: under the next forward, under backward (no clipping), or "
             "alone (none)");
  fields.add(
      "optimizer.state", state, codec::choice<StateFormat>(),
      "How weights and moments are stored: exactly in 12 bytes, or rounded at random to 6 or 5");
}

DType OptimizerConfig::precision_for(std::optional<DType> given, DeviceKind device) const {
  const bool compact = state != StateFormat::kFp32;
  if (compact && given && given != DType::kBf16) {
    throw InputError("optimizer.state=", name_of(state), " keeps the weights in bf16, but the ",
                     "precision is ", name_of(*given), ". Change one of them");
  }
  return given.value_or(compact || device == DeviceKind::kCuda ? DType::kBf16 : DType::kFp32);
}

Overlap OptimizerConfig::overlap_for(bool scales_loss) const {
  if (overlap == Overlap::kBackward && clip_norm > 0) {
    throw InputError(
        "optimizer.overlap=backward updates each unit before the global norm is ",
        "known, so it cannot clip. Set optimizer.clip_norm=0, or leave the overlap at auto");
  }
  if (overlap == Overlap::kBackward && scales_loss) {
    throw InputError(
        "optimizer.overlap=backward updates each unit before an overflow is known, so ",
        "it cannot serve fp16. Use bf16, or leave the overlap at auto");
  }
  return overlap.value_or(clip_norm > 0 || scales_loss ? Overlap::kForward : Overlap::kBackward);
}

}  // namespace sluice
