#include "src/api/fine_tune.h"

#include <optional>

#include "sluice/core/log.h"
#include "src/config/deepspeed/relax.h"
#include "src/train/run.h"

namespace sluice {

bool api::fine_tune(World& world, const std::filesystem::path& config,
                    const std::vector<std::string>& overrides, const objectives::Judge& reward,
                    StopSignals* signals) {
  world.speak_as_one();
  std::optional<train::Run> run;
  world.together([&] {
    config::Config settings = config::Config::load(config, overrides, world.size());
    if (reward && settings.objective.type != objectives::ObjectiveType::kGrpo) {
      throw InputError("a reward is given, but objective.type is ",
                       name_of(settings.objective.type), ". Set it to grpo");
    }
    if (reward) settings.objective.rewards = {{objectives::RewardConfig::Kind::kProgram}};
    config::announce_deepspeed(settings, /*table=*/true);
    run.emplace(world, settings, reward);
  });
  try {
    return run->train(signals) == train::Ending::kDone;
  } catch (const std::exception& error) {
    // Such a program owns the process, and the others would wait for this rank for ever.
    if (signals == nullptr || world.size() == 1 || world.is_shared(error)) throw;
    log::error("on rank ", world.rank(), ": ", error.what());
    world.abort(1);
  }
}

bool fine_tune(World& world, const std::filesystem::path& config,
               const std::vector<std::string>& overrides, const RewardFunction& reward) {
  return api::fine_tune(world, config, overrides,
                        reward ? objectives::judge_by(reward, "function") : nullptr,
                        /*signals=*/nullptr);
}

}  // namespace sluice
