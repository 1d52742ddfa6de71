// `sluice train` and `sluice eval`.
#include <filesystem>
#include <memory>

#include "src/checkpoint/directory.h"
#include "src/cli/command.h"
#include "src/train/output_folder.h"
#include "src/train/run.h"

namespace sluice::cli {
namespace {

namespace fs = std::filesystem;
using train::holds_a_run;

// Nothing, if only the run's export has the weights that `given` stands for.
std::optional<fs::path> checkpoint_for(const fs::path& given) {
  if (holds_a_run(given / "..") && given.filename() == "model") return std::nullopt;
  try {
    return checkpoint::require_checkpoint(given);
  } catch (const InputError&) {
    if (!holds_a_run(given) || !fs::exists(given / "model")) throw;
    return std::nullopt;
  }
}

// A run's folder, or its export or a checkpoint in it, stands for that run's own config.
void look_into_run(ConfigArguments& arguments) {
  const fs::path given = (fs::absolute(arguments.file) / "").lexically_normal().parent_path();
  const std::optional<fs::path> checkpoint = checkpoint_for(given);
  fs::path output = given;
  if (!holds_a_run(given))
    output = checkpoint ? given.parent_path().parent_path() : given.parent_path();
  if (!holds_a_run(output)) {
    throw InputError(str(given), " is not in a run's folder, which would have its settings. Use: ",
                     "sluice eval CONFIG model.path=", given.string());
  }
  arguments.file = output / "config.json";

  const auto quoted = [](const fs::path& path) { return to_text(path.string()); };
  const std::string exported = quoted(output / "model");
  if (!checkpoint && config::Config::load(arguments.file, {}).objective.has_reference()) {
    throw InputError("the run in ", output,
                     " compares with a reference model, so only a checkpoint ",
                     "of it can be evaluated. Name one in ", output / "checkpoints");
  }
  const std::vector<std::string> own =
      checkpoint
          ? std::vector{"output=" + quoted(output), "checkpoint.resume=" + quoted(*checkpoint)}
          : std::vector<std::string>{"output=" + exported, "model.path=" + exported, "lora=null",
                                     "model.quantize=null", "checkpoint.resume=auto"};
  arguments.overrides.insert(arguments.overrides.begin(), own.begin(), own.end());
}

// A run may be evaluated on other ranks than it had. It keeps those of its groups that they allow.
ConfigArguments for_ranks(ConfigArguments run, int ranks) {
  const Json saved = read_json_object(run.file).value("train", Json::object());
  for (const auto& [key, usual] :
       {std::pair{"shard_ranks", "auto"}, {"expert_parallel", "1"}, {"sequence_parallel", "1"}}) {
    const std::optional<int64_t> size = codec::integer(1).read(saved.value(key, Json()));
    if (size && ranks % *size != 0)
      run.overrides.insert(run.overrides.begin(), str("train.", key, "=", usual));
  }
  return run;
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
      "A file of settings, a run's folder, or its export or one of its checkpoints");
  command->callback([config, &status] {
    const bool is_of_run = fs::is_directory(config->file);
    if (is_of_run) look_into_run(*config);
    config->start_python_if_needed();
    const auto evaluate = [](train::Run& run) {
      run.evaluate();
      return kExitDone;
    };
    const auto settings = [&](int ranks) {
      return (is_of_run ? for_ranks(*config, ranks) : *config).load(ranks);
    };
    status = on_all_ranks<train::Run>(settings, evaluate);
  });
}

}  // namespace sluice::cli
