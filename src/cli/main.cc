// The program, and the only place that exits.
#include <csignal>
#include <iostream>

#include <CLI/CLI.hpp>

#include "sluice/core/file.h"
#include "src/cli/command.h"
#include "src/runtime/libtorch.h"

namespace sluice::cli {
namespace {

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
  add_doctor(app);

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
}  // namespace sluice::cli

int main(int argc, char** argv) {
  try {
    // Past a limit on the size of files, a write then fails with a message as on a full disk.
    static_cast<void>(std::signal(SIGXFSZ, SIG_IGN));
    sluice::runtime::prepare_process();
    sluice::runtime::end_process(sluice::cli::run(argc, argv));
  } catch (const std::exception& error) {
    sluice::log::error(error.what());
    sluice::runtime::end_process(sluice::cli::status_of(error));
  }
}
