// `sluice convert`: another trainer's file as a config. python/sluice/_convert translates it.
#include <filesystem>
#include <iostream>
#include <memory>

#include <nlohmann/json.hpp>

#include "core/fields.h"
#include "sluice/core/file.h"
#include "src/cli/command.h"
#include "src/config/config_file.h"
#include "src/data/python.h"
#include "src/plan/mesh.h"

namespace sluice::cli {
namespace {

struct ConvertOptions {
  std::string file;
  std::string output;  // standard output, if empty
  std::string tool;    // told by the file's keys, if empty
  int ranks = 1;
  std::vector<std::string> ignored;
};

// So that nothing is printed that `sluice train` would refuse.
void check_converted(const std::string& yaml, const ConvertOptions& options) {
  const std::string source = "the converted config";
  try {
    const Json content = config::parse_yaml_config(yaml, source);
    config::Config().fields().read(content, source);  // load() would name the file below
    const File file = File::in_memory(source);
    file.write(0, to_text(content));
    config::Config::load(str("/proc/self/fd/", std::to_string(file.descriptor())), {},
                         options.ranks);
  } catch (const InputError& problem) {
    throw InputError(options.file, " converts to settings that Sluice refuses: ", problem.what(),
                     ". The table shows which key that comes from; change it, or --ignore it");
  }
}

void run_convert(const ConvertOptions& options) {
  std::error_code unseen;
  if (exists(std::filesystem::symlink_status(options.output, unseen))) {
    throw InputError(options.output, " exists already. Remove it, or give --output another name");
  }
  std::vector<std::string> arguments{options.file, options.tool, std::to_string(options.ranks)};
  arguments.insert(arguments.end(), options.ignored.begin(), options.ignored.end());
  data::PythonCommand python("convert", arguments);
  std::cerr << python.receive() << '\n';  // the verdicts, which come before a refusal too
  const std::string yaml = python.receive();
  check_converted(yaml, options);
  if (options.output.empty()) {
    std::cout << yaml;
  } else {
    replace_file(options.output, yaml);
  }
}

}  // namespace

void add_convert(CLI::App& app) {
  const auto options = std::make_shared<ConvertOptions>();
  CLI::App* command = app.add_subcommand(
      "convert", "Translate a file of axolotl, LLaMA-Factory or TRL into a config");
  command->add_option("FILE", options->file, "Their YAML or JSON file")->required();
  command->add_option("-o,--output", options->output, "A new .yaml file; else standard output")
      ->check([](const std::string& name) {
        return name.ends_with(".yaml") || name.ends_with(".yml")
                   ? ""
                   : "the config is YAML, so its name must end in .yaml";
      });
  command->add_option("--ranks", options->ranks, "The devices that the file's batch is meant for")
      ->check(CLI::Range(1, plan::kMaxRanks));
  command->add_option("--from", options->tool, "Whose file it is, if its keys do not tell")
      ->check(CLI::IsMember({"axolotl", "llamafactory", "trl", "trl-sft", "trl-dpo", "trl-kto",
                             "trl-orpo", "trl-cpo", "trl-grpo"}));
  command->add_option("--ignore", options->ignored, "A key to leave out; may be repeated")
      ->allow_extra_args(false)
      ->delimiter(',');
  command->callback([options] { run_convert(*options); });
}

}  // namespace sluice::cli
