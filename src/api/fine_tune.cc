#include "sluice/library/fine_tune.h"

#include <optional>

#include "sluice/core/log.h"
#include "src/train/deepspeed.h"
#include "src/train/trainer.h"

namespace sluice {

bool fine_tune(World& world, const std::filesystem::path& config,
               const std::vector<std::string>& overrides, const RewardFunction& reward) {
  if (world.rank() > 0) log::set_level(log::Level::kError);
  std::optional<Trainer> trainer;
  world.together([&] {
    Config settings = Config::load(config, overrides, world.size());
    if (reward && settings.objective.type != ObjectiveType::kGrpo) {
      throw InputError("a reward is given, but objective.type is ",
                       name_of(settings.objective.type), ". Set it to grpo");
    }
    if (reward) settings.objective.reward = {RewardConfig::Kind::kFunction};
    announce_deepspeed(settings, /*table=*/true);
    trainer.emplace(world, settings, reward);
  });
  return trainer->train(/*signals=*/nullptr) == Ending::kDone;
}

}  // namespace sluice
