// `sluice train` and `sluice eval`.
#include <memory>

#include "src/cli/command.h"
#include "src/train/run.h"

namespace sluice::cli {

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
  CLI::App* command =
      app.add_subcommand("eval", "Evaluate the output's newest checkpoint, or another model");
  config->add_to(*command);
  command->callback([config, &status] {
    config->start_python_if_needed();
    const auto evaluate = [](train::Run& run) {
      run.evaluate();
      return kExitDone;
    };
    status = on_all_ranks<train::Run>([&](int ranks) { return config->load(ranks); }, evaluate);
  });
}

}  // namespace sluice::cli
