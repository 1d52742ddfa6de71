// `sluice prepare`: fetches the model and tokenizes the data, so that a run needs neither the
// network nor the time. Takes no GPU and no ranks, and leaves the output folder alone.
#include <iostream>
#include <memory>

#include <nlohmann/json.hpp>

#include "src/cli/command.h"
#include "src/data/corpus.h"
#include "src/data/python.h"
#include "src/plan/mesh.h"
#include "src/train/announce.h"

namespace sluice::cli {
namespace {

struct PrepareOptions {
  int64_t show = 0;  // how many of the first records
  int ranks = 1;
  bool as_json = false;  // then `out` gets the records, or with none to show, the counts
};

Json counts_as_json(const data::Corpus& corpus, const config::Config& config) {
  const data::DatasetCounts counts = corpus.train->counts();
  return {{"records", counts.records},
          {"dropped_records", corpus.dropped_records()},
          {"tokens", counts.tokens},
          {"rows", counts.rows},
          {"eval_rows", corpus.eval ? corpus.eval->counts().rows : 0},
          {"steps", train::count_steps(config, *corpus.train)}};
}

void describe_answers(const objectives::ObjectiveConfig& objective,
                      std::vector<std::string>& answers) {
  std::optional<data::PythonCommand> values;
  if (objective.has_reward(objectives::RewardConfig::Kind::kNumber) && !answers.empty()) {
    values.emplace("final-values", answers);
  }
  for (std::string& answer : answers) {
    answer =
        str("answer   ", to_text(answer), values ? ", whose value is " + values->receive() : "");
  }
}

void run_prepare(const config::Config& config, const PrepareOptions& options, std::ostream& out) {
  if (options.as_json) log::set_level(log::Level::kWarning);  // progress shares standard output
  const runtime::ModelSource source =
      runtime::ModelSource::locate(train::model_request(config), data::HubFiles::kAll);
  const models::Architecture architecture = source.described();
  data::CorpusContext context = train::corpus_context(
      config, source, architecture, train::sequence_length_of(architecture, config));

  const std::string ticket = train::prepare_alone(config, architecture, context);
  const data::Corpus corpus = data::open_corpus(config.data, context, ticket);
  train::announce_data(corpus, config, context.sequence_length);
  if (options.show == 0) {
    if (options.as_json) out << to_text(counts_as_json(corpus, config), 2) << '\n';
    return;
  }
  const std::vector<data::TokenRecord> shown =
      data::first_segments(config.data, context, ticket, options.show);
  std::vector<std::string> answers =
      data::first_answers(config.data, context, ticket, options.show);
  if (!options.as_json) {
    describe_answers(config.objective, answers);
    out << data::describe_segments(shown, answers, context);
    return;
  }
  for (size_t i = 0; i < shown.size(); ++i) {
    Json line{{"input_ids", shown[i].ids}, {"labels", shown[i].labels}};
    if (!answers.empty()) line["answer"] = answers[i];
    out << to_text(line) << '\n';
  }
}

}  // namespace

void add_prepare(CLI::App& app) {
  const auto config = std::make_shared<ConfigArguments>();
  const auto options = std::make_shared<PrepareOptions>();
  CLI::App* command =
      app.add_subcommand("prepare", "Fetch the model and tokenize the data, ahead of a run");
  config->add_to(*command);
  command->add_option("--show", options->show, "Show what is trained in this many first records")
      ->check(CLI::Range(1, 1 << 30));
  command->add_flag("--json", options->as_json, "Print JSON");
  command
      ->add_option("--ranks", options->ranks,
                   "The run's ranks, if a DeepSpeed file's batch needs them")
      ->check(CLI::Range(1, plan::kMaxRanks));
  command->callback([config, options] {
    config->start_python_if_needed();
    run_prepare(config->load(options->ranks, /*table=*/false), *options, std::cout);
  });
}

}  // namespace sluice::cli
