// What the commands share. Each has a file, with its flags and its work.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <system_error>
#include <vector>

#include <CLI/CLI.hpp>

#include "sluice/core/error.h"
#include "sluice/core/log.h"
#include "sluice/dist/world.h"
#include "src/config/config.h"
#include "src/config/deepspeed/relax.h"
#include "src/config/keys.h"

namespace sluice::cli {

inline constexpr int kExitDone = 0;
inline constexpr int kExitFailed = 1;
inline constexpr int kExitBadInput = 2;
inline constexpr int kExitRunAgain = 75;  // EX_TEMPFAIL

// Each adds its commands to `app`. The one that is run may set `status`.
void add_train(CLI::App& app, int& status);
void add_plan(CLI::App& app);
void add_eval(CLI::App& app, int& status);
void add_prepare(CLI::App& app);
void add_generate(CLI::App& app, int& status);
void add_export(CLI::App& app, int& status);
void add_inspect(CLI::App& app);
void add_report(CLI::App& app);
void add_keys(CLI::App& app);
void add_recipe(CLI::App& app);
void add_convert(CLI::App& app);
void add_doctor(CLI::App& app, int& status);

inline constexpr const char* kCheckpointHelp =
    "A checkpoint, or an output folder for its newest, or for its best if it exported that";

// A model with transformers' layers needs Python, so the process turns into that and begins the
// command again. Call it before anything has been printed, and before there is a World.
void start_python_if_needed(const std::function<models::Implementation()>& implementation);
models::Implementation implementation_for(const config::Config& config);

struct ConfigArguments {
  std::string file;
  std::vector<std::string> overrides;

  // Returns CONFIG.
  CLI::Option* add_to(CLI::App& command) {
    CLI::Option* config =
        command.add_option("CONFIG", file, "A YAML or JSON file of settings")->required();
    command.add_option("key=value", overrides, "Settings that override the file's");
    command.footer([] { return "Settings, with their defaults:\n" + config::describe_keys(); });
    return config;
  }
  void start_python_if_needed() const {
    if (std::error_code unseen; std::filesystem::is_fifo(file, unseen)) return;  // it is read once
    cli::start_python_if_needed([this] {
      return implementation_for(config::Config::load_model_settings(file, overrides));
    });
  }
  // A command that prints JSON wants no `table` beside it.
  config::Config load(int ranks, bool table = true) const {
    config::Config config = config::Config::load(file, overrides, ranks);
    config::announce_deepspeed(config, table);
    return config;
  }
};

inline int status_of(const std::exception& error) {
  return dynamic_cast<const InputError*>(&error) != nullptr ? kExitBadInput : kExitFailed;
}

// On every rank, makes a Work of the world and `settings(ranks)`, and runs `command` on it. An
// error ends all ranks, with one message.
template <class Work, class Settings>
int on_all_ranks(const Settings& settings, const std::function<int(Work&)>& command) {
  World world;
  world.speak_as_one();
  std::optional<Work> work;  // outlives the handler: see Run's destructor
  try {
    world.together([&] { work.emplace(world, settings(world.size())); });
    const int status = command(*work);
    world.together([] {});  // for the last warnings
    return status;
  } catch (const std::exception& error) {
    if (!world.is_shared(error)) {
      log::error(world.size() > 1 ? str("on rank ", world.rank(), ": ") : "", error.what());
      world.abort(kExitFailed);
    }
    if (world.rank() == 0) log::error(error.what());
    return work && work->has_begun() ? kExitFailed : status_of(error);
  }
}

}  // namespace sluice::cli
