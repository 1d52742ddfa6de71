// The `sluice` command, and the only place that exits.
#include "src/cli/program.h"

#include <csignal>
#include <iostream>
#include <span>

#include <CLI/CLI.hpp>

#include "sluice/core/file.h"
#include "src/cli/command.h"
#include "src/data/python.h"
#include "src/models/transformers_model.h"
#include "src/runtime/libtorch.h"
#include "src/train/model_options.h"

namespace sluice::cli {
namespace {

// For a command that has to start again in Python.
std::span<char*> command_line;

int run(int argc, char** argv) {
  CLI::App app("Sluice trains language models with ZeRO-3 and offloading.", "sluice");
  app.set_version_flag("--version", "sluice " SLUICE_VERSION);
  app.require_subcommand(1);
  int status = kExitDone;
  add_train(app, status);
  add_plan(app);
  add_eval(app, status);
  add_prepare(app);
  add_generate(app, status);
  add_export(app, status);
  add_inspect(app);
  add_report(app);
  add_keys(app);
  add_recipe(app);
  add_convert(app);
  add_doctor(app, status);

  // Last, or the commands would inherit it.
  app.footer(
      "`sluice COMMAND --help` describes a command.\n"
      "Exit status: 0 done; 1 failed while running; 2 bad input, nothing changed;\n"
      "75 saved and stopped early: run it again to go on.");
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    if (argc == 1) std::cerr << app.help();
    return app.exit(error) == 0 ? kExitDone : kExitBadInput;
  }
  // A run's result is its folder, and it does not fail for its progress lines.
  if (!app.got_subcommand("train") && !std::cout.flush()) {
    throw Error("cannot write to standard output: ", errno_text());
  }
  return status;
}

}  // namespace

void run_program(int argc, char** argv) {
  command_line = {argv, argv + argc};
  try {
    // Past a limit on the size of files, a write then fails with a message as on a full disk.
    static_cast<void>(std::signal(SIGXFSZ, SIG_IGN));
    runtime::prepare_process();
    runtime::end_process(run(argc, argv));
  } catch (const std::exception& error) {
    log::error(error.what());
    runtime::end_process(status_of(error));
  }
}

void start_python_if_needed(const std::function<models::Implementation()>& implementation) {
  if (models::TransformersModel::opener()) return;
  try {
    if (implementation() == models::Implementation::kNative) return;
  } catch (const InputError&) {
    return;  // the command will find it too, and have one rank say so
  }
  data::continue_in_python({command_line.begin() + 1, command_line.end()});
}

models::Implementation implementation_for(const config::Config& config) {
  if (config.model.implementation) return *config.model.implementation;
  // A look ahead would use a pipe up.
  if (std::error_code unseen; std::filesystem::is_fifo(config.model.path.value_or(""), unseen)) {
    return models::Implementation::kNative;
  }
  const runtime::ModelRequest request{.path = config.model.path,
                                      .start_from = train::model_request(config).start_from};
  return runtime::ModelSource::locate(request, data::HubFiles::kDescription).implementation;
}

}  // namespace sluice::cli
