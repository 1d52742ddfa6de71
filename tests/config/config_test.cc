#include "src/config/config.h"

#include <string>
#include <vector>

#include <gmock/gmock.h>
#include <nlohmann/json.hpp>

#include "src/config/keys.h"
#include "tests/support/errors.h"
#include "tests/support/scratch.h"

namespace sluice::config {
namespace {

class ConfigTest : public testing::Test {
 protected:
  Config load(
      const std::vector<std::string>& overrides,
      const std::string& content = R"({"model": {"path": "m"}, "train": {"epochs": 2}})") const {
    return Config::load(scratch_.write("tune.json", content), overrides);
  }

 private:
  ScratchFolder scratch_;
};

TEST_F(ConfigTest, NamesTheOutputAfterTheFileAndReadsWhatItWrites) {
  const Config config = load({"lora.rank=4", "objective.type=grpo", "memory.host_budget=2GiB"});
  EXPECT_EQ(config.output, "runs/tune");
  EXPECT_EQ(load({}, to_text(config.to_json())).to_json(), config.to_json());
}

TEST_F(ConfigTest, AnOverrideOfTheStepsReplacesTheFilesEpochs) {
  EXPECT_EQ(load({"train.steps=7"}).train.epochs, std::nullopt);
  EXPECT_THAT([&] { load({"train.steps=7", "train.epochs=1"}); }, throws<InputError>("both set"));
}

TEST_F(ConfigTest, PreferencesGetASmallerRateUnlessOneIsGiven) {
  EXPECT_EQ(load({"objective.type=dpo"}).optimizer.lr, 1e-6);
  const double usual = load({}).optimizer.lr;
  EXPECT_GT(usual, 1e-6);
  EXPECT_EQ(load({"objective.type=dpo", str("optimizer.lr=", usual)}).optimizer.lr, usual);
}

TEST_F(ConfigTest, WritesAListOfRewardsAsItWasGivenAndNamesEach) {
  const Json rewards = Json::parse(R"(["number", {"function": "a.py:f", "weight": 0.5},
      {"function": "b:f"}, {"command": ["x", "y"], "name": "tests"}])");
  const Config config = load({"objective.type=grpo", "objective.reward=" + to_text(rewards)});
  EXPECT_EQ(config.to_json()["objective"]["reward"], rewards);
  EXPECT_THAT(config.objective.reward_names(), testing::ElementsAre("number", "f", "f_2", "tests"));
  for (const char* bad : {"[]", R"({"function": "f"})", R"({"function": "a.py:f", "wieght": 2})"}) {
    EXPECT_THAT([&] { load({"objective.type=grpo", str("objective.reward=", bad)}); },
                throws<InputError>("FILE.py:NAME"));
  }
}

TEST_F(ConfigTest, ALossBelongsToOneTypeOfObjective) {
  EXPECT_THAT([&] { load({"objective.loss=kto"}); }, throws<InputError>("Set that to dpo"));
  EXPECT_THAT([&] { load({"objective.type=dpo", "objective.loss=gspo"}); },
              throws<InputError>("Set that to grpo"));
  EXPECT_THAT([&] { load({"objective.type=dpo", "objective.simpo_gamma=1"}); },
              throws<InputError>("the sigmoid loss has none"));
  EXPECT_THAT(
      [&] { load({"objective.type=dpo", "objective.loss=orpo", "objective.mixup_alpha=0.1"}); },
      throws<InputError>("no reference model"));
  // As in the config.json that 0.1.0 left.
  EXPECT_EQ(load({"objective.type=grpo", "objective.loss=sigmoid"}).objective.loss(),
            objectives::Loss::kDapo);
}

TEST_F(ConfigTest, RefusesWithTheRemedy) {
  EXPECT_THAT([&] { load({}, "{}"); }, throws<InputError>("model.path is not set"));
  EXPECT_THAT([&] { load({"train.eval_every=5"}); }, throws<InputError>("data.eval"));
  EXPECT_THAT([&] { load({"objective.type=dpo", "data.pack=true"}); },
              throws<InputError>("Remove the key"));
  EXPECT_THAT([&] { load({"checkpoint.allow_changes=optimizer.rl"}); },
              throws<InputError>("Did you mean optimizer.lr?"));
  EXPECT_THAT([] { Config::for_generating("m", {"optimizer.lr=1"}); },
              throws<InputError>("no bearing"));
  EXPECT_THAT([] { describe_keys("memroy"); }, throws<InputError>("Did you mean memory?"));
}

}  // namespace
}  // namespace sluice::config
