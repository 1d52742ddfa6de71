#include <algorithm>
#include <string>
#include <vector>

#include <gmock/gmock.h>
#include <nlohmann/json.hpp>

#include "src/config/config.h"
#include "src/optim/learning_rate.h"
#include "tests/support/errors.h"
#include "tests/support/scratch.h"

namespace sluice::config {
namespace {

using deepspeed::Verdict;
using testing::ElementsAre;
using testing::HasSubstr;

class DeepSpeedTest : public testing::Test {
 protected:
  Config load(const std::string& file, std::vector<std::string> overrides = {}) const {
    overrides.insert(overrides.begin(),
                     {"model.path=m", "deepspeed=" + scratch.write("ds.json", file).string()});
    return Config::load(scratch.write("run.json", own_config), overrides, ranks);
  }

  // The settings that differ from those of a run with no DeepSpeed file, as "key=value".
  std::string changes(const std::string& file, std::vector<std::string> overrides = {}) const {
    const Json with = load(file, overrides).to_json();
    overrides.emplace_back("deepspeed=null");
    const Json without = load(file, overrides).to_json();
    std::vector<std::string> found;
    for (const auto& [section, settings] : with.items()) {
      if (!settings.is_object()) continue;
      for (const auto& [name, value] : settings.items()) {
        if (value == without[section][name]) continue;
        found.push_back(
            str(name, "=", value.is_string() ? value.get<std::string>() : value.dump()));
      }
    }
    return join(found, " ");
  }

  auto loading(const std::string& file) const {
    return [this, file] { load(file); };
  }

  static Verdict verdict(const Config& config, const std::string& key) {
    const auto& lines = config.deepspeed->lines;
    const auto line = std::ranges::find(lines, key, &deepspeed::Account::Line::key);
    return lines.at(line - lines.begin()).verdict;
  }

  ScratchFolder scratch;
  std::string own_config = "{}";
  int ranks = 2;
};

TEST_F(DeepSpeedTest, TheCommandLineBeatsTheConfigWhichBeatsTheFile) {
  own_config = R"({"optimizer": {"lr": 2, "eps": 2, "clip_norm": 1}})";
  const Config config = load(R"({"gradient_clipping": 5, "optimizer": {"type": "AdamW", "params":
      {"lr": 1, "eps": 1, "weight_decay": 1, "betas": [0.1, 0.2]}}})",
                             {"optimizer.lr=3", R"(optimizer={"weight_decay": 0})"});
  EXPECT_EQ(config.optimizer.lr, 3);
  EXPECT_EQ(config.optimizer.eps, 2);
  EXPECT_EQ(config.optimizer.clip_norm, 1);  // given, though it is the default
  EXPECT_EQ(config.optimizer.weight_decay, 0);
  EXPECT_THAT(config.optimizer.betas, ElementsAre(0.1, 0.2));
  EXPECT_EQ(verdict(config, "optimizer.params.eps"), Verdict::kOverridden);
  EXPECT_EQ(verdict(config, "optimizer.params.betas"), Verdict::kUsed);
}

TEST_F(DeepSpeedTest, AutoMeansUnset) {
  const std::string file = R"({
    "train_batch_size": "auto", "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto", "gradient_clipping": "auto",
    "fp16": {"enabled": "auto"}, "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": "auto", "eps": null}},
    "scheduler": {"type": "WarmupDecayLR", "params": {"warmup_min_lr": "auto",
      "warmup_max_lr": "auto", "warmup_num_steps": "auto", "total_num_steps": "auto"}},
    "zero_optimization": {"offload_param": null, "offload_optimizer": {"device": "auto"}}})";
  EXPECT_EQ(changes(file), "type=WarmupDecayLR");
  const Config config = load(file);
  for (const auto& line : config.deepspeed->lines) {
    EXPECT_EQ(line.verdict, line.key.ends_with(".type") ? Verdict::kUsed : Verdict::kUnset)
        << line.key;
  }
}

TEST_F(DeepSpeedTest, AnyTwoBatchSizesGiveTheThird) {
  const std::string total = R"("train_batch_size": 2.4e1,)";
  const std::string micro = R"("train_micro_batch_size_per_gpu": 4,)";
  const std::string steps = R"("gradient_accumulation_steps": 3,)";
  for (const std::string& keys :
       {total + micro, total + steps, micro + steps, str(total, micro, steps)}) {
    EXPECT_EQ(changes("{" + keys + "}"), "global_batch=24 micro_batch=4") << keys;
  }
  EXPECT_EQ(changes("{" + total + "}"), "global_batch=24");
  EXPECT_EQ(changes("{" + micro + "}"), "global_batch=8 micro_batch=4");
  EXPECT_EQ(changes("{" + steps + "}"), "");

  ranks = 3;
  const std::string all = "{" + total + micro + steps + "}";
  EXPECT_THAT(loading(all), throws<InputError>("make 36", "3 rank(s)", "set train.global_batch"));
  EXPECT_EQ(changes(all, {"train.global_batch=5"}), "micro_batch=4");
}

TEST_F(DeepSpeedTest, ThePrecisionIsTheOneThatIsOn) {
  const auto precision = [&](const std::string& fp16, const std::string& bf16) {
    return load(str(R"({"fp16": {"enabled": )", fp16, R"(}, "bf16": {"enabled": )", bf16, "}}"))
        .train.precision;
  };
  EXPECT_EQ(precision("true", "false"), Precision::kFp16);
  EXPECT_EQ(precision(R"("auto")", "true"), Precision::kBf16);
  EXPECT_EQ(precision("false", "false"), Precision::kFp32);
  EXPECT_EQ(precision(R"("auto")", "false"), Precision::kFp32);
  EXPECT_EQ(precision("false", R"("auto")"), std::nullopt);
  EXPECT_THAT([&] { precision("true", "true"); }, throws<InputError>("Turn one off"));
  EXPECT_EQ(changes(R"({"fp16": {"enabled": false}})"), "precision=fp32");
  EXPECT_EQ(changes(R"({"bfloat16": {"enabled": true}})"), "precision=bf16");
  EXPECT_EQ(changes(R"({"bf16": {"enabled": false},
                        "torch_autocast": {"enabled": true, "dtype": "torch.bfloat16"}})"),
            "precision=bf16");
}

TEST_F(DeepSpeedTest, TheLossScaleHasDeepSpeedsDefaultsAndOnlyUnderFp16) {
  EXPECT_EQ(changes(R"({"fp16": {"enabled": true}})"),
            "precision=fp16 growth_interval=1000 hysteresis=2");
  EXPECT_EQ(changes(R"({"fp16": {"enabled": true, "loss_scale": 128, "hysteresis": 4}})"),
            "precision=fp16 initial_scale=128.0 growth_factor=1.0 backoff_factor=1.0");
  const std::string open = R"({"fp16": {"enabled": "auto", "loss_scale": 0, "hysteresis": 3,
      "initial_scale_power": 32, "loss_scale_window": 5, "min_loss_scale": 2}})";
  EXPECT_EQ(changes(open), "");
  EXPECT_EQ(changes(open, {"train.precision=fp16"}),
            "initial_scale=4294967296.0 growth_interval=5 hysteresis=3 min_scale=2.0");
}

TEST_F(DeepSpeedTest, AdamIsAdamWUnlessItIsToldOtherwise) {
  const auto with = [&](const std::string& type, const std::string& params) {
    return changes(str(R"({"optimizer": {"type": ")", type, R"(", "params": {)", params, "}}}"));
  };
  EXPECT_EQ(with("Adam", ""), "lr=0.001");
  EXPECT_EQ(with("ADAM", R"("adam_w_mode": false, "torch_adam": true)"), "type=adam lr=0.001");
  EXPECT_EQ(with("AdamW", R"("adam_w_mode": false)"), "lr=0.001");
  EXPECT_EQ(with("AdamW", R"("torch_adam": true)"), "lr=0.001 weight_decay=0.01");
}

// Each list is what DeepSpeed 0.19.6's engine held in param_groups[0]["lr"] before each step().
TEST_F(DeepSpeedTest, SchedulersGiveTheRatesOfDeepSpeedsEngine) {
  const auto expect = [&](const std::string& type, const std::string& params,
                          const std::vector<double>& rates) {
    const Config config = load(
        str(R"({"optimizer": {"type": "AdamW", "params": {"lr": 0.5}}, "scheduler": {"type": ")",
            type, R"(", "params": {)", params, "}}}"));
    for (int64_t done = 0; done < std::ssize(rates); ++done) {
      EXPECT_NEAR(optim::learning_rate(config.schedule, config.optimizer.lr, done, 100),
                  rates[done], 1e-12 * rates[done])
          << type << " " << params << " after " << done;
    }
  };
  expect("WarmupLR", "", {0, 0, 0.050171665944, 0.07952020911994, 0.100343331888});
  expect("WarmupLR", R"("warmup_num_steps": 4, "warmup_min_lr": 0.1, "warmup_max_lr": 0.9)",
         {0.1, 0.1, 0.5, 0.7339850002885, 0.9, 0.9, 0.9});
  expect("WarmupLR", R"("warmup_num_steps": 1, "warmup_type": "linear")", {0, 0, 0.25, 0.5, 0.5});
  expect("WarmupDecayLR", R"("warmup_num_steps": 3, "total_num_steps": 6)",
         {0, 0, 6.309297535715e-4, 1e-3, 1e-3, 6.666666666667e-4, 3.333333333333e-4, 0, 0});
  expect("WarmupDecayLR", R"("warmup_num_steps": 2, "total_num_steps": 5, "warmup_min_lr": 0.1,
                             "warmup_max_lr": 0.9, "warmup_type": "linear")",
         {0.1, 0.1, 0.5, 0.9, 0.6333333333333, 0.3666666666667, 0.1, 0.1, 0.1});
  expect("WarmupCosineLR", R"("warmup_num_steps": 3, "total_num_steps": 6)",
         {0, 0, 0.3154648767857, 0.5, 0.3750125, 0.1250375, 5e-5, 5e-5, 5e-5});
  expect("WarmupCosineLR", R"("warmup_num_steps": 2, "total_num_steps": 20, "warmup_type": "linear",
                              "warmup_min_ratio": 0.2, "cos_min_ratio": 0.1)",
         {0, 0.1, 0.3, 0.4965817444277, 0.4864308396768, 0.4698557158515, 0.4473599997018});
  expect("WarmupCosineLR", R"("warmup_num_steps": 4, "total_num_steps": 3)",
         {0, 0, 0.25, 0.3962406251803, 0.5, 5e-5, 5e-5});
}

TEST_F(DeepSpeedTest, RatiosFollowTheUsersRateAndDefaultsGoWithTheirScheduler) {
  EXPECT_EQ(changes(R"({"scheduler": {"type": "WarmupCosineLR", "params":
                        {"cos_min_ratio": 0.25, "warmup_num_steps": 3}}})",
                    {"optimizer.lr=8"}),
            "type=WarmupCosineLR warmup_steps=3.0 min_lr=2.0");
  EXPECT_EQ(changes(R"({"scheduler": {"type": "WarmupDecayLR"}})", {"schedule.type=cosine"}), "");
}

TEST_F(DeepSpeedTest, OffloadDevicesAreTiers) {
  const auto with = [&](const std::string& zero) {
    return changes(R"({"zero_optimization": {)" + zero + "}}");
  };
  EXPECT_EQ(with(R"("offload_optimizer": {"device": "cpu", "nvme_path": "/a"})"),
            "gradients=host optimizer=host");
  EXPECT_EQ(with(R"("cpu_offload": true, "cpu_offload_param": false)"),
            "gradients=host optimizer=host");
  EXPECT_EQ(with(R"("offload_param": {"device": "none"})"), "weights=device");
  EXPECT_EQ(with(R"("offload_optimizer": {"device": "cpu", "ratio": 0.3})"), "");
  EXPECT_EQ(with(R"("offload_optimizer": {"device": "nvme", "nvme_path": "/a"},
                    "offload_param": {"device": "nvme", "nvme_path": "/b"},
                    "aio": {"block_size": 262144})"),
            R"(nvme_paths=["/a","/b"] nvme_block_size=262144 weights=nvme gradients=nvme )"
            "optimizer=nvme");
}

TEST_F(DeepSpeedTest, ReadsRatelsNames) {
  EXPECT_EQ(changes(R"({"aio_config": {"queue_depth": 4}, "zero_config": {
                "offload_param": {"device": "nvme", "nvme_path": "/a", "buffer_size": 1.2e9},
                "offload_act": {"device": "nvme", "nvme_path": "/a"}}})"),
            R"(nvme_paths=["/a"] nvme_queue_depth=4 weights=nvme activations=nvme)");
}

TEST_F(DeepSpeedTest, EarlierStagesSayThatTheThirdIsUsed) {
  for (const char* zero : {R"({"stage": 0})", R"({"stage": 1})", R"({"stage": 2})", "true"}) {
    EXPECT_THAT(load(str(R"({"zero_optimization": )", zero, "}")).deepspeed->table(),
                HasSubstr("stage 3 is used"));
  }
}

TEST_F(DeepSpeedTest, WarnsOfWhatItDoesNotKnowOrDo) {
  const Config config = load(R"({
    "zero_optimization": {"stage3_param_persitence_threshold": 1, "sub_group_size": 1e14,
                          "zero_quantized_weights": false, "zero_quantized_gradients": true},
    "wandb": {"enabled": true, "project": "p"}, "comet": {"enabled": false, "project": "p"},
    "colour\n": 1})");
  EXPECT_THAT(config.deepspeed->warnings(),
              ElementsAre(HasSubstr("Did you mean stage3_param_persistence_threshold?"),
                          HasSubstr("unquantized"), HasSubstr("wandb.enabled"),
                          testing::AllOf(HasSubstr("colour\\n"), HasSubstr("unknown"))));
  EXPECT_EQ(verdict(config, "zero_optimization.sub_group_size"), Verdict::kNotNeeded);
}

TEST_F(DeepSpeedTest, RefusesToTrainSomethingElse) {
  const std::string lamb = R"({"optimizer": {"type": "Lamb", "params": {"lr": 9}}})";
  EXPECT_THAT(loading(lamb), throws<InputError>("Lamb", "ds.json", "set optimizer.type"));
  EXPECT_EQ(changes(lamb, {"optimizer.type=adamw"}), "");
  EXPECT_THAT(loading(R"({"scheduler": {"type": "OneCycle"}})"),
              throws<InputError>("OneCycle", "set schedule.type"));
  EXPECT_THAT(loading(R"({"optimizer": {"type": "Adam", "params": {"amsgrad": true}}})"),
              throws<InputError>("no AMSGrad"));
  EXPECT_THAT(loading(R"({"compression_training": {"a": {"b": {"enabled": true}}}})"),
              throws<InputError>("remove compression_training"));
  EXPECT_EQ(changes(R"({"curriculum_learning": {"enabled": false, "min_difficulty": 8}})"), "");
}

TEST_F(DeepSpeedTest, NamesTheKeyOfABadValue) {
  for (const auto& [file, words] : std::vector<std::pair<std::string, std::string>>{
           {R"({"train_batch_size": 0})", "train_batch_size is 0"},
           {R"({"gradient_clipping": "1"})", "gradient_clipping in"},
           {R"({"fp16": true})", "expected an object"},
           {R"({"fp16": {"enabled": "yes"}})", "expected true or false"},
           {R"({"zero_config": {"offload_param": {"device": "ssd"}}})",
            "zero_config.offload_param"},
           {R"({"zero_optimization": {"stage": 4}})", "from 0 to 3"},
           {R"({"zero_optimization": {"offload_param": {"device": "nvme"}}})",
            "nvme_paths is empty"},
           {R"({"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 0.1}}})", "whole"},
           {R"({"aio": {"block_size": 1000}})", "a multiple of 4096"},
           {R"({"aio": {"queue_depth": 1}, "aio_config": {"queue_depth": 2}})", "same setting"}}) {
    EXPECT_THAT(loading(file), throws<InputError>(words));
  }
}

}  // namespace
}  // namespace sluice::config
