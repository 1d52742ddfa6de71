// `sluice inspect`, `report` and `keys`, whose work is all in the layers below.
#include <iostream>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "src/checkpoint/inspect.h"
#include "src/cli/command.h"
#include "src/train/report/page.h"

namespace sluice::cli {

void add_inspect(CLI::App& app) {
  const auto checkpoint = std::make_shared<std::string>();
  CLI::App* command = app.add_subcommand("inspect", "Describe a checkpoint");
  command->add_option("CHECKPOINT", *checkpoint, kCheckpointHelp)->required();
  const auto verify = std::make_shared<bool>();
  command->add_flag("--verify", *verify, "Read every file, and check its checksum");
  command->callback([checkpoint, verify] {
    std::cout << checkpoint::inspect_checkpoint(*checkpoint, *verify) << '\n';
  });
}

void add_report(CLI::App& app) {
  CLI::App* command = app.add_subcommand("report", "Chart a run, or compare several, on one page");
  const auto outputs = std::make_shared<std::vector<std::string>>();
  command->add_option("OUTPUT", *outputs, "Each run's output folder; it may still be training")
      ->required();
  const auto file = std::make_shared<std::optional<std::string>>();
  command
      ->add_option("--output", *file,
                   "The page; else OUTPUT/report.html, or comparison.html for several runs")
      ->type_name("FILE");
  command->callback([outputs, file] {
    log::info("Wrote ", train::write_report({outputs->begin(), outputs->end()}, *file).string());
  });
}

void add_keys(CLI::App& app) {
  const auto topic = std::make_shared<std::string>();
  CLI::App* command = app.add_subcommand("keys", "Describe the keys of a config");
  CLI::Option* only = command->add_option("KEY", *topic, "Only this key or section: lr, memory");
  const auto markdown = std::make_shared<bool>();
  command->add_flag("--markdown", *markdown, "Print the manual's page instead")->excludes(only);
  command->callback([topic, markdown] {
    std::cout << (*markdown ? config::keys_as_markdown() : config::describe_keys(*topic));
  });
}

}  // namespace sluice::cli
