// `sluice inspect`, `report`, `keys` and `recipe`, whose work is all in the layers below.
#include <iomanip>
#include <iostream>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "src/checkpoint/inspect.h"
#include "src/cli/command.h"
#include "src/cli/recipes.h"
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

void add_recipe(CLI::App& app) {
  const auto name = std::make_shared<std::string>();
  CLI::App* command = app.add_subcommand("recipe", "Print a config to start from, or list them");
  command->add_option("NAME", *name, "The recipe to print")->check(CLI::IsMember(recipes()));
  command->callback([name] {
    for (const auto& [each, text] : recipes()) {
      if (each == *name) std::cout << text;
      // Its first line is a comment that says what it is for.
      if (name->empty())
        std::cout << std::left << std::setw(9) << each << text.substr(1, text.find('\n'));
    }
  });
}

}  // namespace sluice::cli
