// The keys that decide what is learned: the batch, the precision, the optimizer and its rate.
#include <algorithm>
#include <cctype>
#include <cmath>

#include "sluice/core/numeric.h"
#include "src/config/deepspeed/rules.h"

namespace sluice::config::deepspeed {
namespace {

constexpr const char* kTotal = "train_batch_size";
constexpr const char* kMicro = "train_micro_batch_size_per_gpu";
constexpr const char* kAccumulation = "gradient_accumulation_steps";

std::string lowercase(std::string text) {
  std::ranges::transform(text, text.begin(), [](unsigned char c) { return std::tolower(c); });
  return text;
}

std::string optimizer_key(const char* name) { return str("optimizer.params.", name); }
std::string scheduler_key(const char* name) { return str("scheduler.params.", name); }

// For a block whose `type` Sluice lacks: only the user's own choice of `setting` lets it pass.
void replace_block(Translation& file, const std::string& block, const std::string& setting,
                   const std::string& choices) {
  const std::string type = block + ".type";
  if (!file.is_given(setting)) {
    file.refuse(type, ", but Sluice has only ", choices, ". To train with one of those, set ",
                setting);
  }
  for (const std::string& key : file.keys_in(block)) {
    file.note(key, Verdict::kNotNeeded,
              str("it is for the ", block, " that ", setting, " replaces"));
  }
  file.copy(type, setting);
}

// torch_autocast's precision, if it is on. Both keep an fp32 master, as Sluice does.
void take_autocast(Translation& file) {
  constexpr const char* kSwitch = "torch_autocast.enabled";
  constexpr const char* kType = "torch_autocast.dtype";
  if (!file.is_on(kSwitch)) return;
  std::string name = lowercase(file.literal(kType, codec::text()).value_or("float16"));
  if (name.starts_with("torch.")) name.erase(0, name.find('.') + 1);
  const bool bf16 = name == "bfloat16" || name == "bf16";
  if (!bf16 && name != "float16" && name != "fp16" && name != "half") {
    file.refuse(kType, "; expected bfloat16 or float16");
  }
  for (const char* key : {kSwitch, kType}) {
    if (file.has(key)) file.set(key, "train.precision", bf16 ? "bf16" : "fp16");
  }
}

// WarmupLR and WarmupDecayLR name their rates, and ignore the optimizer's.
void take_rates(Translation& file, std::optional<double> usual_peak, bool decays) {
  if (file.copy(scheduler_key("warmup_max_lr"), "optimizer.lr", usual_peak)) {
    file.note(optimizer_key("lr"), Verdict::kNotNeeded,
              "the scheduler's warmup_max_lr replaces it");
  }
  file.copy(scheduler_key("warmup_min_lr"), "schedule.warmup_min_lr");
  if (decays) file.copy(scheduler_key("warmup_min_lr"), "schedule.min_lr");
}

// WarmupCosineLR names a share of the optimizer's rate.
void take_ratio(Translation& file, const std::string& key, const std::string& setting,
                std::optional<double> if_absent) {
  std::optional<double> ratio = file.literal(key, codec::number({.max = 1}));
  if (!file.has(key)) ratio = if_absent;
  if (!ratio) return file.leave(key, setting);
  file.set(key, setting, *ratio * file.value_of("optimizer.lr").get<double>());
  file.remark(key, str("which is ", *ratio, " of optimizer.lr"));
}

}  // namespace

// The total is the micro-batch times the accumulation times the ranks. Any two give the third.
void take_batch(Translation& file, int ranks) {
  const Codec<int64_t> rows = codec::integer(1, int64_t{1} << 20U);
  const std::optional<int64_t> total = file.literal(kTotal, rows);
  const std::optional<int64_t> micro = file.literal(kMicro, rows);
  const std::optional<int64_t> accumulation = file.literal(kAccumulation, rows);
  file.copy(kTotal, "train.global_batch");
  file.copy(kMicro, "train.micro_batch");

  const int64_t product = micro.value_or(1) * accumulation.value_or(1) * ranks;
  const std::string factors =
      str(micro.value_or(1), " row(s) x ", accumulation.value_or(1), " x ", ranks, " rank(s)");
  if (micro && !total) {
    const char* key = accumulation ? kAccumulation : kMicro;
    file.set(key, "train.global_batch", product);
    if (!file.is_given("train.global_batch")) file.remark(key, "which is " + factors);
    file.leave(kTotal, "train.global_batch");
  } else if (micro && accumulation) {
    if (product != total && !file.is_given("train.global_batch")) {
      file.refuse(kTotal, ", but the micro-batch and the accumulation make ", product, ": ",
                  factors, ". Remove one of the three, or set train.global_batch");
    }
    file.note(kAccumulation, Verdict::kNotNeeded, "it follows from the two batch sizes");
  } else if (total && accumulation) {
    file.set(kAccumulation, "train.micro_batch", ceil_div(*total, *accumulation * ranks));
    file.leave(kMicro, "train.micro_batch");
  } else {
    file.note(kAccumulation, Verdict::kNotNeeded, "with no batch size it decides nothing");
  }
  if (!accumulation) file.note(kAccumulation, Verdict::kUnset, "it follows from the batch sizes");
}

void take_precision(Translation& file) {
  constexpr const char* kFp16 = "fp16.enabled";
  constexpr const char* kBf16 = "bf16.enabled";
  const std::optional<bool> fp16 = file.literal(kFp16, codec::boolean());
  const std::optional<bool> bf16 = file.literal(kBf16, codec::boolean());
  if (fp16 == true && bf16 == true) file.refuse(kFp16, ", and so is bf16.enabled. Turn one off");

  const bool bf16_is_open = file.has(kBf16) && !bf16;
  const char* decisive = nullptr;
  if (fp16 == true || bf16 == true) {
    decisive = fp16 == true ? kFp16 : kBf16;
    file.set(decisive, "train.precision", fp16 == true ? "fp16" : "bf16");
  } else if ((fp16 || bf16) && !bf16_is_open && !file.is_on("torch_autocast.enabled")) {
    decisive = bf16 ? kBf16 : kFp16;
    file.set(decisive, "train.precision", "fp32");
  }
  take_autocast(file);

  for (const char* key : {kFp16, kBf16}) {
    if (key == decisive) continue;
    file.leave(key, "train.precision");
    if (file.literal(key)) file.note(key, Verdict::kNotNeeded, "it is off");
  }
}

void take_loss_scale(Translation& file) {
  constexpr const char* kFixed = "fp16.loss_scale";
  constexpr const char* kPower = "fp16.initial_scale_power";
  const auto needless = [&](const char* reason) {
    for (const char* key : {kPower, "fp16.loss_scale_window", "fp16.hysteresis",
                            "fp16.min_loss_scale", "fp16.consecutive_hysteresis"}) {
      file.note(key, Verdict::kNotNeeded, reason);
    }
  };
  if (file.value_of("train.precision") != "fp16" || file.keys_in("fp16").empty()) {
    file.note(kFixed, Verdict::kNotNeeded, "only fp16 has a loss scale");
    return needless("only fp16 has a loss scale");
  }
  if (file.literal(kFixed, codec::number()) > 0) {
    file.copy(kFixed, "scaler.initial_scale");
    file.set(kFixed, "scaler.growth_factor", 1);
    file.set(kFixed, "scaler.backoff_factor", 1);
    return needless("the scale is fixed");
  }

  file.note(kFixed, Verdict::kUsed, "the scale is dynamic");
  if (const std::optional<int64_t> power = file.literal(kPower, codec::integer(0, 99))) {
    file.set(kPower, "scaler.initial_scale", std::exp2(*power));
  } else {
    file.leave(kPower, "scaler.initial_scale");
  }
  file.copy("fp16.loss_scale_window", "scaler.growth_interval", 1000);
  file.copy("fp16.hysteresis", "scaler.hysteresis", 2);
  file.copy("fp16.min_loss_scale", "scaler.min_scale");
}

void take_optimizer(Translation& file) {
  constexpr const char* kType = "optimizer.type";
  file.copy("gradient_clipping", "optimizer.clip_norm", 1);
  const std::optional<std::string> type = file.literal(kType, codec::text());
  const std::string name = lowercase(type.value_or("adamw"));
  if (name != "adam" && name != "adamw") {
    return replace_block(file, "optimizer", "optimizer.type", "Adam and AdamW");
  }

  // DeepSpeed's Adam is AdamW, unless it is told otherwise.
  const std::string mode = optimizer_key("adam_w_mode");
  const bool decoupled = file.literal(mode, codec::boolean()) != false || name == "adamw";
  file.leave(kType, "optimizer.type");
  if (type) file.set(kType, "optimizer.type", decoupled ? "adamw" : "adam");
  if (name == "adam" && file.literal(mode)) {
    file.set(mode, "optimizer.type", decoupled ? "adamw" : "adam");
  } else {
    file.note(mode, Verdict::kNotNeeded, "the type decides");
  }

  // With no type there is no optimizer, and so none of its defaults.
  const auto usually = [&](bool applies, double value) {
    return type && applies ? std::optional(value) : std::nullopt;
  };
  const std::string torch_adam = optimizer_key("torch_adam");
  file.copy(optimizer_key("lr"), "optimizer.lr", usually(true, 1e-3));
  file.copy(optimizer_key("betas"), "optimizer.betas");
  file.copy(optimizer_key("eps"), "optimizer.eps");
  file.copy(optimizer_key("weight_decay"), "optimizer.weight_decay",
            usually(file.is_on(torch_adam) && decoupled, 0.01));
  if (file.value_of("optimizer.weight_decay") != 0) {
    file.remark(optimizer_key("weight_decay"), "but not on biases and norms");
  }
  file.note(torch_adam, Verdict::kNotNeeded, "Sluice has one Adam, on the CPU and the GPU");
}

void take_scheduler(Translation& file) {
  constexpr const char* kType = "scheduler.type";
  const std::optional<std::string> type = file.literal(kType, codec::text());
  const bool decays = type == "WarmupDecayLR";
  const bool cosine = type == "WarmupCosineLR";
  if (type && type != "WarmupLR" && !decays && !cosine) {
    return replace_block(file, "scheduler", "schedule.type",
                         "constant, linear, cosine, WarmupLR, WarmupDecayLR and WarmupCosineLR");
  }

  // A scheduler's defaults go with it, where the user has chosen another.
  const bool taken = file.copy(kType, "schedule.type");
  const auto usually = [&](bool applies, double value) {
    return taken && applies ? std::optional(value) : std::nullopt;
  };
  const std::string warmup = scheduler_key("warmup_num_steps");
  file.literal(warmup, codec::integer(0));  // Sluice would take a fraction for a share of the run
  file.copy(warmup, "schedule.warmup_steps", usually(true, 1000));
  file.copy(scheduler_key("warmup_type"), "schedule.warmup_type");
  file.copy(scheduler_key("total_num_steps"), "schedule.total_steps");
  if (cosine) {
    take_ratio(file, scheduler_key("warmup_min_ratio"), "schedule.warmup_min_lr", std::nullopt);
    take_ratio(file, scheduler_key("cos_min_ratio"), "schedule.min_lr", usually(true, 1e-4));
  } else {
    take_rates(file, usually(decays, 1e-3), decays);
  }
}

}  // namespace sluice::config::deepspeed
