#include "src/train/announce.h"

#include <array>
#include <cmath>
#include <numeric>
#include <vector>

#include <nlohmann/json.hpp>

#include "sluice/core/log.h"
#include "src/models/transformers_model.h"
#include "src/plan/memory.h"
#include "src/plan/planner.h"
#include "src/plan/step_time.h"
#include "src/train/report/parts.h"

namespace sluice::train {
namespace {

std::string describe_packing(const plan::ModelLayout& model) {
  if (!model.packing()) return "";
  double frozen = 0;
  double packed = 0;
  for (const plan::UnitLayout& unit : model.units) {
    if (unit.frozen()) frozen += static_cast<double>(unit.elements);
    if (unit.format.packing) packed += static_cast<double>(unit.elements);
  }
  return str(", and ", std::lround(100 * packed / frozen), "% of the base in ",
             name_of(*model.packing()));
}

void announce_sources(const data::Corpus& corpus, const config::Config& config) {
  const std::vector<int64_t> rows = corpus.train->source_rows();
  std::vector<double> weights = source_weights(config);
  if (weights.empty()) weights.assign(rows.begin(), rows.end());
  const double epochs = static_cast<double>(count_steps(config, *corpus.train)) /
                        static_cast<double>(steps_per_epoch(config, *corpus.train));
  const double drawn = epochs * static_cast<double>(corpus.train->counts().rows);
  for (size_t i = 0; i < corpus.train_names.size(); ++i) {
    const double share = weights[i] / std::reduce(weights.begin(), weights.end());
    log::info("  ", corpus.train_names[i], ": ", format_count(rows[i]), " rows, ",
              format_fixed(100 * share, 1), "% of each step, ",
              format_fixed(share * drawn / static_cast<double>(rows[i]), 2), " passes in the run");
  }
}

std::string describe_mesh(const plan::ModelLayout& model, const plan::Plan& plan,
                          const plan::Machine& machine) {
  std::string text =
      str("  mesh: ", plan.mesh.replicas, " replica(s) of ", plan.mesh.shards, " shard(s)");
  if (model.expert_parallel > 1)
    text += str(", with the experts divided among ", model.expert_parallel);
  std::vector<std::string> compared;
  compared.reserve(plan.seconds_by_mesh.size());
  for (const auto& [shards, seconds] : plan.seconds_by_mesh)
    compared.push_back(str(format_fixed(seconds, 3), " s with ", shards));
  if (!compared.empty()) text += str(". By its shards, a step would take ", join(compared));
  if (!machine.spans_nodes()) return text + "\n";
  const double crossing = plan::predict_step_time(model, plan, machine).network_bytes;
  return text + str("\n  network: a rank receives ", format_bytes(std::llround(crossing)),
                    " a step from other nodes, at ",
                    format_bytes(std::llround(machine.rates.network_bytes)), "/s\n");
}

}  // namespace

std::string describe_model(const models::Architecture& architecture,
                           const plan::ModelLayout& model) {
  const int64_t all = model.count_parameters();
  const int64_t trained = model.count_trained_parameters();
  const StateFormat state = *model.units[model.trained_units().at(0)].format.state;
  const nn::ExpertsSpec* experts = architecture.experts();
  const std::string layers =
      architecture.transformers
          ? str(architecture.transformers->facts().layers, " of transformers' own")
          : str(architecture.layers.size(), " native");
  return str("Model: ", architecture.model_type, ", ", layers, " layers, ",
             experts != nullptr
                 ? str(experts->rule.chosen, " of ", experts->rule.experts, " experts, ")
                 : "",
             format_count(all), " parameters",
             trained < all ? str(" (", format_count(trained), " of them trained)") : "", ", ",
             model.precision_name(),
             state != StateFormat::kFp32 ? str(" with ", name_of(state), " state") : "",
             describe_packing(model));
}

std::string describe_plan(const plan::ModelLayout& model, const plan::Plan& plan,
                          const plan::Machine& machine) {
  const Json choices = plan::describe(plan, model);
  const std::string size =
      plan.data.has_full_rows || plan.split.micro_batch
          ? str(choices["micro_batch"], " row(s)")
          : str("up to ", format_count(plan.split.micro_tokens), " tokens, in a usual step");
  std::string text = str("Plan: ", choices["sweeps"], " sweep(s) of ", choices["sweep"],
                         " micro-batch(es) of ", size, "; overlap: ", name_of(plan.overlap), "\n");
  if (machine.spans_nodes() || plan.mesh.replicas > 1 || model.expert_parallel > 1)
    text += describe_mesh(model, plan, machine);
  for (const char* role : {"weights", "gradients", "optimizer", "activations"}) {
    text += str("  ", role, ": ", in_shares(choices[role]), "\n");
  }
  if (plan.generation.sequences > 0) {
    text +=
        str("  generation: ", plan.generation.sequences, " sequence(s) at once, with a cache of ",
            format_bytes(plan.generation.cached * plan::cache_bytes(model)), "; the weights ",
            plan.generation.gathered ? "stay gathered"
                                     : "do not fit gathered, so they are streamed for each token",
            "\n");
  }
  const plan::StepTime time = plan::predict_step_time(model, plan, machine);
  return text + str(plan::memory_table(model, plan, machine.budgets), "\nPredicted step",
                    plan.generation.sequences > 0 ? ", without generation" : "", ": ",
                    format_fixed(time.seconds, 3), " s, limited by ", time.limit);
}

void warn_of_idle_ranks(const plan::ModelLayout& model, int ranks, int64_t global_batch) {
  const int groups = ranks / model.sequence_parallel;
  if (global_batch >= groups) return;
  log::warning("train.global_batch is ", global_batch, ", so ",
               (groups - global_batch) * model.sequence_parallel, " of the ", ranks,
               " ranks get no row in a step. Raise it to a multiple of ", groups);
}

void announce_data(const data::Corpus& corpus, const config::Config& config,
                   int64_t sequence_length) {
  constexpr std::array kRowNames{" rows of up to ", " pairs, each side of up to ",
                                 " prompts in rows of ", " answers in rows of "};
  const config::TrainSettings& train = config.train;
  const auto type = static_cast<size_t>(config.objective.record_use());
  const data::DatasetCounts counts = corpus.train->counts();
  const int64_t dropped = corpus.dropped_records();
  log::info("Data: ", format_count(counts.records), " record(s)",
            dropped > 0 ? str(", without ", format_count(dropped), " dropped") : "", " -> ",
            format_count(counts.tokens), " tokens -> ", format_count(counts.rows),
            kRowNames.at(type), format_count(sequence_length), " -> ",
            format_count(steps_per_epoch(config, *corpus.train)), " steps an epoch at ",
            format_count(train.global_batch), " ",
            std::array{"rows", "pairs", "completions", "answers"}.at(type), " a step");
  announce_sources(corpus, config);
  if (corpus.eval) log::info("Evaluation: ", format_count(corpus.eval->counts().rows), " rows");
  if (corpus.holds_nothing_out) {
    log::warning("data.eval is data.train itself, so it says nothing of unseen data. To hold some ",
                 "out, give other files or a share such as 0.02");
  }

  constexpr int64_t kFewSteps = 10;
  if (const int64_t steps = count_steps(config, *corpus.train); steps < kFewSteps) {
    log::warning("the run has only ", steps, " step(s), so the model will learn little. ",
                 train.steps ? "Raise train.steps"
                             : "Lower train.global_batch, raise train.epochs, or give more data");
  }
}

std::string describe_weights(const config::Config& config, const runtime::ModelSource& source) {
  const std::string name = config.model.path.value_or("");
  if (source.start) return str(name, " and the adapter ", source.start->string());
  if (!source.adapters.empty()) return name + ", merged into its base";
  if (!source.weights) return "random weights for " + name;
  return checkpoint::find_checkpoint(*source.weights) ? source.weights->string() : name;
}

void announce(const Setup& setup, const Device& device, int64_t steps_done) {
  const config::Config& config = setup.config;
  const runtime::ModelSource& source = setup.model.source;
  const plan::ModelLayout& layout = setup.layout();
  const plan::Machine& machine = setup.machine;
  const int64_t total_steps = setup.total_steps;
  log::info(describe_model(setup.model.architecture, layout), ", from ",
            describe_weights(config, source));
  if (config.lora.enabled && !config.exported.merge_lora && !source.is_plain_folder()) {
    log::info("PEFT cannot load ",
              config.model.config != "{}" ? "a base with model.config" : "model.path as a base",
              ", so the export will have the adapters merged in");
  }
  if (!source.added_tokens.empty()) {
    log::info("The added tokens have the id(s) ", join(source.added_tokens),
              ", in a vocabulary of ", format_count(setup.model.architecture.embedding.vocabulary));
  }
  if (!setup.model.architecture.file_layout.other_parts.empty() &&
      setup.model.other_parts.tensors().empty()) {
    log::warning("model.path has no weights for its vision tower, so the export will have none");
  }
  if (config.lora.enabled && !config.lora.tokens->empty()) {
    log::info("Beside the adapters, the rows of ", config.lora.tokens->size(),
              " token(s) are trained: ", join(*config.lora.tokens));
  }
  log::info("Ranks: ", machine.ranks, " on ", device.name(), ", with ", machine.threads,
            " thread(s) each",
            layout.sequence_parallel > 1
                ? str("; groups of ", layout.sequence_parallel, " share each row")
                : "");
  log::info(describe_plan(layout, setup.plan, machine));
  warn_of_idle_ranks(layout, machine.ranks, config.train.global_batch);

  announce_data(setup.data.corpus, config, layout.sequence_length);
  if (steps_done >= total_steps) {
    log::info("No steps are left to train in ", config.output, "\n");
    return;
  }
  const int64_t per_epoch = steps_per_epoch(config, *setup.data.corpus.train);
  log::info("Training for ",
            steps_done > 0 ? str("the last ", format_count(total_steps - steps_done), " of ") : "",
            format_count(total_steps), " steps (",
            format_fixed(static_cast<double>(total_steps) / static_cast<double>(per_epoch), 2),
            " epochs) into ", config.output, "\n");
}

}  // namespace sluice::train
