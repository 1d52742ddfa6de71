// `sluice train` and `sluice eval`.
#include <filesystem>
#include <memory>

#include "src/checkpoint/directory.h"
#include "src/cli/command.h"
#include "src/train/run.h"

namespace sluice::cli {
namespace {

// A run's folder, or a checkpoint in one, stands for that run's own config.
void look_into_run(ConfigArguments& arguments) {
  if (!std::filesystem::is_directory(arguments.file)) return;
  const std::filesystem::path checkpoint = checkpoint::require_checkpoint(arguments.file);
  const std::filesystem::path output =
      (std::filesystem::absolute(checkpoint) / "../../").lexically_normal();
  if (!std::filesystem::exists(output / "metrics.jsonl")) {
    throw InputError(str(checkpoint), " is not in a run's folder, which would have its settings. ",
                     "Use: sluice eval CONFIG model.path=", checkpoint.string());
  }
  arguments.overrides.insert(
      arguments.overrides.begin(),
      {"output=" + to_text(output.string()), "checkpoint.resume=" + to_text(checkpoint.string())});
  arguments.file = output / "config.json";
}

}  // namespace

void add_train(CLI::App& app, int& status) {
  const auto config = std::make_shared<ConfigArguments>();
  CLI::App* command = app.add_subcommand("train", "Train a model, alone or under mpirun or srun");
  config->add_to(*command);
  command->callback([config, &status] {
    config->start_python_if_needed();
    StopSignals signals(StopSignals::Catches::kUserSignal);
    const auto train = [&](train::Run& run) {
      return run.train(&signals) == train::Ending::kInterrupted ? kExitRunAgain : kExitDone;
    };
    status = on_all_ranks<train::Run>([&](int ranks) { return config->load(ranks); }, train);
  });
}

void add_eval(CLI::App& app, int& status) {
  const auto config = std::make_shared<ConfigArguments>();
  CLI::App* command = app.add_subcommand("eval", "Evaluate a run, a checkpoint or a model");
  config->add_to(*command)->description(
      "A file of settings, a run's folder, or a checkpoint in one");
  command->callback([config, &status] {
    look_into_run(*config);
    config->start_python_if_needed();
    const auto evaluate = [](train::Run& run) {
      run.evaluate();
      return kExitDone;
    };
    status = on_all_ranks<train::Run>([&](int ranks) { return config->load(ranks); }, evaluate);
  });
}

}  // namespace sluice::cli
