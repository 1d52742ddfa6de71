#include "sluice/library/fine_tune.h"

#include <cmath>
#include <fstream>

#include <nlohmann/json.hpp>

#include "sluice/core/json.h"
#include "tests/dist/test_world.h"
#include "tests/support/errors.h"
#include "tests/support/scratch.h"

namespace sluice::api {
namespace {

class FineTuneTest : public ::testing::Test {
 protected:
  FineTuneTest() {
    const Json model{
        {"model_type", "gpt2"}, {"n_embd", 8}, {"n_head", 1}, {"n_layer", 1}, {"vocab_size", 256}};
    const Json settings{
        {"output", folder_ / "run"},
        {"model", {{"path", scratch_.write("model.json", to_text(model))}, {"tokenizer", "bytes"}}},
        {"data",
         {{"train", scratch_.write("prompts.jsonl", R"({"prompt": "Hello", "answer": "four"})")},
          {"cache", folder_ / "cache"},
          {"sequence_length", 64}}},
        {"train", {{"device", "cpu"}, {"steps", 2}, {"global_batch", 4}}},
        {"objective", {{"type", "grpo"}, {"group_size", 4}, {"max_new_tokens", 3}}}};
    scratch_.write("run.json", to_text(settings));
    world().all_gather(0);
  }
  void TearDown() override { world().all_gather(0); }  // all are done with the first rank's folder

  ScratchFolder scratch_;
  std::filesystem::path folder_ = world().broadcast(scratch_.path());
};

TEST_F(FineTuneTest, ACallbackGivesTheRewards) {
  const RewardFunction reward = [](std::span<const Attempt> attempts) {
    std::vector<double> rewards;
    for (const Attempt& attempt : attempts) {
      EXPECT_THAT(attempt.prompt, ::testing::HasSubstr("Hello"));
      rewards.push_back(static_cast<double>(attempt.answer.size()));
    }
    return rewards;
  };
  EXPECT_TRUE(fine_tune(world(), folder_ / "run.json", {}, reward));
  std::ifstream metrics(folder_ / "run/metrics.jsonl");
  std::vector<double> means;
  for (std::string line; std::getline(metrics, line);) means.push_back(Json::parse(line)["reward"]);
  EXPECT_THAT(means, ::testing::ElementsAre(4, 4));
}

TEST_F(FineTuneTest, ARewardThatIsNotANumberOnOneRankFailsAll) {
  const RewardFunction reward = [](std::span<const Attempt> attempts) {
    return std::vector<double>(attempts.size(), world().rank() == world().size() - 1 ? NAN : 1);
  };
  EXPECT_THAT([&] { fine_tune(world(), folder_ / "run.json", {}, reward); },
              throws<Error>("expected a finite number"));
}

}  // namespace
}  // namespace sluice::api
