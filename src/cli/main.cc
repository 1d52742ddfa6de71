// The commands and their flags, and the only place that decides an exit status.
#include <csignal>
#include <functional>
#include <iostream>
#include <optional>
#include <string>
#include <vector>

#include <CLI/CLI.hpp>

#include "core/fields.h"
#include "sluice/core/error.h"
#include "sluice/core/file.h"
#include "sluice/core/log.h"
#include "sluice/dist/world.h"
#include "src/checkpoint/inspect.h"
#include "src/train/config.h"
#include "src/train/deepspeed.h"
#include "src/train/doctor.h"
#include "src/train/export_command.h"
#include "src/train/generate_command.h"
#include "src/train/keys.h"
#include "src/train/plan_report.h"
#include "src/train/prepare_command.h"
#include "src/train/report/page.h"
#include "src/train/runtime.h"
#include "src/train/trainer.h"

namespace sluice {
namespace {

constexpr int kDone = 0;
constexpr int kFailed = 1;
constexpr int kBadInput = 2;
constexpr int kRunAgain = 75;  // EX_TEMPFAIL

struct ConfigArguments {
  std::string file;
  std::vector<std::string> overrides;

  void add_to(CLI::App& command) {
    command.add_option("CONFIG", file, "A JSON file of settings")->required();
    command.add_option("key=value", overrides, "Settings that override the file's");
    command.footer([] { return "Settings, with their defaults:\n" + describe_keys(); });
  }
  // A command that prints JSON wants no `table` beside it.
  Config load(int ranks, bool table = true) const {
    Config config = Config::load(file, overrides, ranks);
    announce_deepspeed(config, table);
    return config;
  }
};

int status_of(const std::exception& error) {
  return dynamic_cast<const InputError*>(&error) != nullptr ? kBadInput : kFailed;
}

bool has_begun(const Trainer& trainer) { return trainer.has_begun(); }
bool has_begun(const GenerateCommand& /*command*/) { return false; }

// On every rank, makes a Job of the world and `settings(ranks)`, and runs `command` on it. An error
// ends all ranks, with one message.
template <class Job, class Settings>
int on_all_ranks(const Settings& settings, const std::function<int(Job&)>& command) {
  World world;
  if (world.rank() > 0) log::set_level(log::Level::kError);
  std::optional<Job> job;  // outlives the handler: see Trainer's destructor
  try {
    world.together([&] { job.emplace(world, settings(world.size())); });
    return command(*job);
  } catch (const std::exception& error) {
    if (!world.is_shared(error)) {
      log::error(world.size() > 1 ? str("on rank ", world.rank(), ": ") : "", error.what());
      world.abort(kFailed);
    }
    if (world.rank() == 0) log::error(error.what());
    return job && has_begun(*job) ? kFailed : status_of(error);
  }
}

int train(const ConfigArguments& arguments) {
  StopSignals signals(StopSignals::Catches::kUserSignal);
  return on_all_ranks<Trainer>([&](int ranks) { return arguments.load(ranks); },
                               [&](Trainer& trainer) {
                                 return trainer.train(&signals) == Ending::kInterrupted ? kRunAgain
                                                                                        : kDone;
                               });
}

int evaluate(const ConfigArguments& arguments) {
  return on_all_ranks<Trainer>([&](int ranks) { return arguments.load(ranks); },
                               [](Trainer& trainer) {
                                 trainer.evaluate();
                                 return kDone;
                               });
}

int generate(const GenerateOptions& options) {
  log::set_level(log::Level::kWarning);  // progress would share standard output
  return on_all_ranks<GenerateCommand>([&](int /*ranks*/) { return options; },
                                       [](GenerateCommand& command) {
                                         command.run(std::cout, std::cerr);
                                         return kDone;
                                       });
}

// For work that must be done once, even if a launcher has started several ranks.
int on_first_rank(const std::function<void()>& work) {
  World world;
  try {
    world.together(world.rank() == 0 ? work : [] {});
    return kDone;
  } catch (const std::exception& error) {
    if (world.rank() == 0) log::error(error.what());
    return status_of(error);
  }
}

// Holds a flag to what the config key of the same meaning allows.
template <class T>
CLI::Validator as_in(const Codec<T>& codec) {
  const auto problem = [codec](const std::string& text) {
    const Json value = Json::parse(text, nullptr, /*allow_exceptions=*/false);
    const bool valid = codec.read(value) || codec.read(Json::parse("0" + text, nullptr, false));
    return valid ? "" : str(text, " is not ", codec.expected);
  };
  return {problem, ""};
}

void add_generate_flags(CLI::App& command, GenerateOptions& options) {
  command
      .add_option("MODEL", options.model,
                  "A hub name, a Hugging Face or PEFT folder, or a checkpoint")
      ->required();
  command.add_option("key=value", options.overrides,
                     "Settings such as train.device and memory.weights");
  command.add_option("--prompt", options.prompts, "A text to complete; may be repeated")
      ->allow_extra_args(false);
  command.add_option("--prompts", options.prompt_file, "A file of them, in JSON Lines");
  command.add_flag("--raw", options.raw, "Leave out the chat template");
  command
      .add_option("--max-tokens", options.max_tokens,
                  "The most in a completion; the model's own, or else 256")
      ->check(as_in(codec::integer(1, 1 << 24)));
  command.add_flag("--no-generation-config", options.ignores_generation_config,
                   "Take nothing but the end tokens from the model's generation_config.json");
  command
      .add_option("--repetition-penalty", options.repetition_penalty,
                  "1 is none. This and the next three are the model's own by default")
      ->check(as_in(codec::number({.max = 1e3, .excludes_min = true})));
  command.add_option("--temperature", options.temperature, "0 is greedy")
      ->check(as_in(codec::number({.max = 1e3})));
  command
      .add_option("--top-k", options.top_k, "Sample among this many likeliest tokens; 0 for all")
      ->check(as_in(codec::integer(0)));
  command
      .add_option("--top-p", options.top_p,
                  "Sample among the likeliest tokens with this much probability")
      ->check(as_in(codec::number({.max = 1, .excludes_min = true})));
  command.add_option("--seed", options.seed, "Decides what is sampled")
      ->check(as_in(codec::seed()));
  command
      .add_option("--suppress", options.suppress,
                  "Ids of tokens never to sample, with commas between")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->check(as_in(codec::integer(0)));
  command.add_option("--stop", options.stop, "Ids of more tokens that end a completion")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->check(as_in(codec::integer(0)));
  command.add_flag("--json", options.as_json, "Print JSON Lines, as for several prompts");
}

int plan(const ConfigArguments& arguments, PlanQuery query) {
  query.threads_per_node = World().threads();
  std::cout << report_plan(arguments.load(query.ranks, !query.as_json), query) << '\n';
  return kDone;
}

int run(int argc, char** argv) {
  CLI::App app("Sluice trains language models with ZeRO-3 and offloading.", "sluice");
  app.set_version_flag("--version", "sluice " SLUICE_VERSION);
  app.require_subcommand(1);
  int status = kDone;
  ConfigArguments config;

  CLI::App* command = app.add_subcommand("train", "Train a model, alone or under mpirun or srun");
  config.add_to(*command);
  command->callback([&] { status = train(config); });

  PlanQuery query;
  const CLI::Range counts(1, 1 << 16);
  command = app.add_subcommand("plan", "Predict a run's memory and time, with no GPU or weights");
  config.add_to(*command);
  command->add_option("--ranks", query.ranks, "Ranks on all nodes together")->check(counts);
  command->add_option("--nodes", query.nodes, "Nodes")->check(counts);
  command->add_flag("--json", query.as_json, "Print JSON");
  command->callback([&] { status = plan(config, query); });

  command = app.add_subcommand("eval", "Evaluate the output's newest checkpoint, or another model");
  config.add_to(*command);
  command->callback([&] { status = evaluate(config); });

  PrepareOptions prepare;
  command = app.add_subcommand("prepare", "Fetch the model and tokenize the data, ahead of a run");
  config.add_to(*command);
  command->add_option("--show", prepare.show, "Show what is trained in this many first records")
      ->check(CLI::Range(1, 1 << 30));
  command->add_flag("--json", prepare.as_json, "Print JSON");
  command->add_option("--ranks", query.ranks, "Of the run, if a DeepSpeed file's batch needs them")
      ->check(counts);
  command->callback(
      [&] { run_prepare(config.load(query.ranks, /*table=*/false), prepare, std::cout); });

  GenerateOptions generating;
  command = app.add_subcommand("generate", "Complete prompts, alone or under mpirun or srun");
  add_generate_flags(*command, generating);
  command->callback([&] { status = generate(generating); });

  constexpr const char* kCheckpointHelp = "A checkpoint, or an output folder for its newest";
  std::string checkpoint;
  std::string folder;
  std::string dtype;
  ExportOptions exporting;
  command = app.add_subcommand("export", "Write a checkpoint's weights as a Hugging Face folder");
  command->add_option("CHECKPOINT", checkpoint, kCheckpointHelp)->required();
  command->add_option("FOLDER", folder, "A new or empty folder")->required();
  command->add_option("--dtype", dtype, "By default, the precision of the training")
      ->check(CLI::IsMember({"fp32", "bf16", "fp16"}));
  command->add_flag("--merge-lora", exporting.merge_lora, "Merge LoRA adapters into their base");
  command->add_option("--base", exporting.base, "That base, if it has moved since the training");
  command->callback([&] {
    exporting.dtype = codec::choice<DType>().read(dtype);
    status = on_first_rank([&] { export_checkpoint(checkpoint, folder, exporting); });
  });

  bool verify = false;
  command = app.add_subcommand("inspect", "Describe a checkpoint");
  command->add_option("CHECKPOINT", checkpoint, kCheckpointHelp)->required();
  command->add_flag("--verify", verify, "Read every file, and check its checksum");
  command->callback([&] { std::cout << inspect_checkpoint(checkpoint, verify) << '\n'; });

  command = app.add_subcommand("report", "Chart a run, finished or not, in OUTPUT/report.html");
  command->add_option("OUTPUT", folder, "The run's output folder")->required();
  command->callback([&] { log::info("Wrote ", write_report(folder).string()); });

  std::string topic;
  bool markdown = false;
  command = app.add_subcommand("keys", "Describe the keys of a config");
  CLI::Option* only = command->add_option("KEY", topic, "Only this key or section: lr, memory");
  command->add_flag("--markdown", markdown, "Print the manual's page instead")->excludes(only);
  command->callback([&] { std::cout << (markdown ? keys_as_markdown() : describe_keys(topic)); });

  DoctorOptions doctor{.version = SLUICE_VERSION};
  command = app.add_subcommand("doctor", "Check this machine, and save its rates for the planner");
  command->add_option("--nvme", doctor.nvme_paths,
                      "Folders to swap to; the working one by default");
  command->add_flag("--cpu", doctor.cpu_only, "Measure the CPU, even if there is a GPU");
  command->callback([&] { run_doctor(doctor); });

  // Last, or the commands would inherit it.
  app.footer(
      "`sluice COMMAND --help` describes a command.\n"
      "Exit status: 0 done; 1 failed while running; 2 bad input, nothing changed;\n"
      "75 saved and stopped early: run it again to go on.");
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    if (argc == 1) std::cerr << app.help();
    return app.exit(error) == 0 ? kDone : kBadInput;
  }
  // A run's result is its folder, and it does not fail for its progress lines.
  if (!app.got_subcommand("train") && !std::cout.flush()) {
    throw Error("cannot write to standard output: ", errno_text());
  }
  return status;
}

}  // namespace
}  // namespace sluice

int main(int argc, char** argv) {
  try {
    // Past a limit on the size of files, a write then fails with a message as on a full disk.
    static_cast<void>(std::signal(SIGXFSZ, SIG_IGN));
    sluice::prepare_process();
    sluice::end_process(sluice::run(argc, argv));
  } catch (const std::exception& error) {
    sluice::log::error(error.what());
    sluice::end_process(sluice::status_of(error));
  }
}
