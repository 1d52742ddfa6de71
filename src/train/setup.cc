#include "src/train/setup.h"

#include <sys/resource.h>

#include <algorithm>
#include <cmath>
#include <ctime>
#include <functional>
#include <iomanip>
#include <iterator>
#include <numeric>
#include <set>
#include <utility>

#include "core/host.h"
#include "dist/watchdog.h"
#include "sluice/core/log.h"
#include "src/config/deepspeed/relax.h"
#include "src/data/chat_template.h"
#include "src/objectives/reward.h"
#include "src/plan/candidates.h"
#include "src/plan/planner.h"
#include "src/plan/probe/links.h"
#include "src/plan/probe/machine.h"
#include "src/runtime/first_rank.h"
#include "src/runtime/step_sizes.h"
#include "src/train/advice.h"

namespace sluice::train {
namespace {

std::string today() {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  return str(std::put_time(localtime_r(&now, &local), "%F"));
}

// A rank reads the rows of a step at once.
void require_room_for_batch(const config::Config& config, const data::Dataset& data, int groups,
                            int ranks_per_node) {
  constexpr int64_t kBytesPerRow = 160;   // its three vectors
  constexpr int64_t kBytesPerToken = 28;  // with what a micro-batch makes of it
  const data::DatasetCounts counts = data.counts();
  const int64_t rows = ceil_div(std::min(config.train.global_batch, counts.rows), groups);
  const int64_t bytes = rows * (kBytesPerRow + (kBytesPerToken * (counts.tokens / counts.rows)));
  int64_t room = available_host_bytes() / ranks_per_node;
  if (rlimit limit{}; getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY) {
    room = std::min(room, narrow<int64_t>(limit.rlim_cur));
  }
  if (bytes <= room) return;
  throw InputError("train.global_batch is ", format_count(config.train.global_batch), ", so a ",
                   "step's rows would take ", format_bytes(bytes), " on each rank, which has ",
                   format_bytes(room), ". Lower it: it counts rows, not tokens");
}

// The ranks of one CPU have only its memory between them, which decides nothing.
plan::Machine measure_machine(World& world, Device& device, const config::Config& config,
                              const nn::DecoderOptions& options) {
  plan::Machine machine =
      plan::probe_machine(world, device, config.memory, options.all_to_all_ranks());
  if (world.size() == 1 || (device.kind() == DeviceKind::kCpu && !machine.spans_nodes()))
    return machine;
  Watchdog watchdog(world, std::chrono::duration<double>(config.train.timeout));
  watchdog.note(0, "measuring the links between the ranks");
  machine.rates = plan::with_measured_links(world, device, machine);
  return machine;
}

// Before the data is tokenized, which may take long. The remedies that it names hold for any data.
void refuse_if_hopeless(const config::Config& config, const runtime::LoadedModel& model,
                        const plan::Machine& machine) {
  plan::PlanRequest shortest_rows = config.plan_request();
  shortest_rows.data = {.bounds = {{}}, .has_full_rows = false};
  if (!plan::has_plan(model.layout(), machine, shortest_rows))
    plan_or_advise(config, model.architecture, model.layout(), machine, config.plan_request());
}

plan::PlanRequest request_for(World& world, const Workload& work, const plan::Machine& machine,
                              const std::optional<Resumption>& earlier) {
  // A change of the batch size moves the place in the data away from the count of steps.
  const int64_t ahead =
      earlier ? earlier->record.position(work.config, work.data.sampler) - earlier->steps_done : 0;
  const auto measured = [&](const plan::PlanRequest& request) {
    return with_data(world, request, work.config, work.layout(), work.data,
                     work.total_steps + std::max<int64_t>(0, ahead), world.size());
  };

  plan::PlanRequest request = work.config.plan_request();
  // Measured rates could tip the choice of a mesh either way.
  if (work.config.train.deterministic && !request.shard_ranks) {
    const std::vector<int> possible = plan::possible_shards(work.layout(), machine.ranks);
    if (!possible.empty()) request.shard_ranks = possible.back();
  }
  if (earlier &&
      earlier->record.hardware == hardware_of(work.config, machine.device, machine.ranks)) {
    const RunRecord& record = earlier->record;
    const int shards = narrow<int>(record.shard_ranks.value_or(machine.ranks));
    plan::PlanRequest as_before = request;
    as_before.shard_ranks = request.shard_ranks.value_or(shards);
    if (!request.micro_batch && !request.micro_tokens && !request.sweep &&
        as_before.shard_ranks == shards) {
      as_before.micro_batch = record.micro_batch;
      as_before.micro_tokens = record.micro_tokens;
      as_before.sweep = record.sweep;
    }
    as_before = measured(as_before);
    if (plan::has_plan(work.layout(), machine, as_before)) return as_before;
    log::warning("the checkpoint's batch split does not fit any more, so results will agree ",
                 "with an unbroken run only to rounding");
  }
  return measured(request);
}

// What data.sequence_length=auto stands for. `needed` is from data::needed_row_length().
int64_t automatic_row_length(const config::Config& config, const models::Architecture& architecture,
                             int64_t needed) {
  const int64_t usual = data::automatic_sequence_length(needed, architecture.max_positions);
  const objectives::ObjectiveConfig& objective = config.objective;
  if (!objective.makes_rows() || !config.samples.prompts.empty()) return usual;
  // The plan provides for full rows there, so they are no longer than they can get. KTO puts one
  // chat's prompt before another's answer.
  const int64_t longest = objective.loss() == objectives::Loss::kKto ? 2 * needed : needed;
  return longest > 0 ? std::min(usual, longest) : usual;
}

// `wanted`, or else about the longest length that fits. The model's own does.
int64_t fitting_row_length(const config::Config& config, const runtime::LoadedModel& model,
                           const plan::Machine& machine, int64_t wanted) {
  constexpr int64_t kCloseEnough = 64;
  const plan::PlanRequest request = config::without_deepspeeds_choices(config).plan_request();
  const auto has_room = [&](int64_t length) {
    nn::DecoderOptions options = model.options;
    options.sequence_length = length;
    return plan::has_plan(models::layout_of(model.architecture, options), machine, request);
  };
  if (has_room(wanted)) return wanted;
  int64_t fits = model.options.sequence_length;
  for (int64_t too_long = wanted; too_long - fits > kCloseEnough;) {
    const int64_t middle = std::midpoint(fits, too_long);
    (has_room(middle) ? fits : too_long) = middle;
  }
  log::warning("the longest record needs rows of ", format_count(wanted), " tokens, but in this ",
               "memory they can have only ", format_count(fits));
  return fits;
}

// A model that does not stop where a turn ends has not been trained on such chats.
std::vector<int64_t> tokens_to_train(const config::Config& config,
                                     const runtime::ModelOrigin& origin,
                                     const data::EncodeStats& stats) {
  const std::vector<int64_t> known = origin.end_tokens();
  const auto is_new = [&](int64_t id) { return std::ranges::count(known, id) == 0; };
  if (config.objective.type != objectives::ObjectiveType::kLm || !stats.turn_end ||
      !is_new(*stats.turn_end))
    return {};
  std::set<int64_t> ids{*stats.turn_end};
  std::ranges::copy_if(stats.markers, std::inserter(ids, ids.end()), is_new);
  return {ids.begin(), ids.end()};
}

}  // namespace

Workload open_workload(World& world, config::Config config, runtime::LoadedModel model,
                       const plan::Machine* machine) {
  const std::optional<std::string> tokenizer = model.source.tokenizer;
  const std::string date = world.on_first_rank([&] {
    return data::prints_date(config.data, tokenizer) ? config.data.template_date.value_or(today())
                                                     : "";
  });
  if (!date.empty()) config.data.template_date = date;

  nn::DecoderOptions options = model.options;
  data::CorpusContext context =
      corpus_context(config, model.source, model.architecture, options.sequence_length);
  const std::string ticket =
      world.on_first_rank([&] { return data::prepare_corpus(config.data, context); });
  bool rows_follow_data = false;
  if (!config.data.sequence_length) {
    const int64_t needed =
        runtime::on_first_rank(world, [&] { return data::needed_row_length(context, ticket); });
    const int64_t wanted = automatic_row_length(config, model.architecture, needed);
    const bool may_not_fit = machine != nullptr && wanted > options.sequence_length;
    context.sequence_length = options.sequence_length =
        may_not_fit ? fitting_row_length(config, model, *machine, wanted) : wanted;
    rows_follow_data = config.objective.makes_rows() && options.sequence_length == wanted;
  }
  std::string dropped;
  runtime::on_first_rank(world,
                         [&] { dropped = data::review_corpus(config.data, context, ticket); });
  data::Corpus corpus;
  world.together([&] {
    corpus = data::open_corpus(config.data, context, ticket);
    require_room_for_batch(config, *corpus.train, world.size() / options.sequence_parallel,
                           world.local_size());
  });

  runtime::ModelOrigin& origin = model.origin;
  if (config.lora.enabled && !config.lora.tokens) {
    config.lora.tokens = runtime::on_first_rank(
        world, [&] { return tokens_to_train(config, origin, corpus.encode_stats); });
  }
  world.together([&] {
    if (!config.lora.enabled) return;
    config.lora.train_tokens(model.source.added_tokens);
    if (model.start) {
      for (const auto& [module, ids] : model.start->saved.config.tokens)
        config.lora.train_tokens(ids);
    }
    options.lora.tokens = config.lora.tokens;
  });
  runtime::on_first_rank(world, [&] {
    data::save_chat_settings(config.data, corpus.encode_stats, tokenizer, origin.config,
                             origin.tokenizer, origin.settings);
  });

  const int64_t total_steps = count_steps(config, *corpus.train);
  runtime::TrainingData data = in_batches(config, std::move(corpus));
  data.dropped = std::move(dropped);
  return {std::move(config), runtime::with_options(world, std::move(model), options),
          std::move(data), total_steps, rows_follow_data};
}

Setup set_up(World& world, Device& device, config::Config config, runtime::LoadedModel model,
             const std::optional<Resumption>& earlier) {
  const plan::Machine machine = measure_machine(world, device, config, model.options);
  config = config::relax_deepspeed(std::move(config), model.layout(), machine);
  world.together([&] { refuse_if_hopeless(config, model, machine); });

  Workload work = open_workload(world, std::move(config), std::move(model), &machine);
  work.config = config::relax_deepspeed(std::move(work.config), work.layout(), machine);
  const plan::PlanRequest request = request_for(world, work, machine, earlier);
  const nn::DecoderOptions options =
      with_fewest_tiles(work.model.architecture, work.model.options, machine, request);
  work.model = runtime::with_options(world, std::move(work.model), options);
  plan::Plan plan;
  world.together([&] {
    plan = plan_or_advise(work.config, work.model.architecture, work.layout(), machine, request);
  });
  return {std::move(work), machine, std::move(plan)};
}

plan::PlanRequest with_data(World& world, plan::PlanRequest request, const config::Config& config,
                            const plan::ModelLayout& model, const runtime::TrainingData& data,
                            int64_t batches, int ranks) {
  if (!config.objective.makes_rows()) {
    request.data = runtime::measure_steps(world, data, batches, model, request, ranks);
  }
  return request;
}

nn::DecoderOptions with_fewest_tiles(const models::Architecture& architecture,
                                     const nn::DecoderOptions& options,
                                     const plan::Machine& machine,
                                     const plan::PlanRequest& request) {
  if (architecture.transformers) return options;
  nn::DecoderOptions untiled = options;
  untiled.tiles_long_rows = false;
  return plan::is_better_untiled(nn::Decoder(architecture, options).layout(),
                                 nn::Decoder(architecture, untiled).layout(), machine, request)
             ? untiled
             : options;
}

data::CorpusContext corpus_context(const config::Config& config, const runtime::ModelSource& source,
                                   const models::Architecture& architecture,
                                   int64_t sequence_length) {
  constexpr int64_t kRandomStepsPerEpoch = 100;  // `random` has no size of its own
  using RewardKind = objectives::RewardConfig::Kind;
  const config::TrainSettings& train = config.train;
  return {.tokenizer = source.tokenizer,
          .vocabulary = architecture.embedding.vocabulary,
          .sequence_length = sequence_length,
          .seed = static_cast<uint64_t>(train.seed),
          .random_train_rows = train.global_batch * train.steps.value_or(kRandomStepsPerEpoch),
          .random_eval_rows = train.global_batch,
          .use = config.objective.record_use(),
          .answer_tokens = config.objective.type == objectives::ObjectiveType::kGrpo
                               ? config.objective.sampling.max_new_tokens
                               : 0,
          .answer_problem = std::bind_front(objectives::answer_problem, config.objective),
          .takes_images = architecture.takes_images,
          .keeps_columns = config.objective.has_reward(RewardKind::kFunction) ||
                           config.objective.has_reward(RewardKind::kProgram)};
}

std::string prepare_alone(const config::Config& config, const models::Architecture& architecture,
                          data::CorpusContext& context) {
  std::string ticket = data::prepare_corpus(config.data, context);
  if (!config.data.sequence_length) {
    context.sequence_length =
        automatic_row_length(config, architecture, data::needed_row_length(context, ticket));
  }
  data::review_corpus(config.data, context, ticket);
  return ticket;
}

runtime::TrainingData in_batches(const config::Config& config, data::Corpus corpus) {
  std::optional<RandomKey> order;
  if (config.data.shuffle && !has_random_data(config))
    order = RandomKey(config.train.seed).with("order");
  std::vector<data::Sampler::Source> sources{{corpus.train->counts().rows}};
  if (const std::vector<double> weights = source_weights(config); !weights.empty()) {
    sources.clear();
    for (const int64_t rows : corpus.train->source_rows())
      sources.push_back({rows, weights[sources.size()]});
  }
  const data::Sampler sampler(sources, config.rows_per_batch(), order);
  return {std::move(corpus), sampler, config.train.global_batch};
}

int64_t steps_per_epoch(const config::Config& config, const data::Dataset& data) {
  return ceil_div(data.counts().rows, config.rows_per_batch()) *
         config.objective.updates_per_rollout;
}

int64_t count_steps(const config::Config& config, const data::Dataset& data) {
  const config::TrainSettings& train = config.train;
  const int64_t per_epoch = steps_per_epoch(config, data);
  const double steps = train.epochs.value_or(1) * static_cast<double>(per_epoch);
  constexpr double kRounding = 1e-12;  // a tenth of 30 steps is 3, not 4
  return train.steps.value_or(static_cast<int64_t>(std::ceil(steps * (1 - kRounding))));
}

bool has_random_data(const config::Config& config) {
  return data::is_random(config.data.train, "data.train");
}

std::vector<double> source_weights(const config::Config& config) {
  const data::DataSources& sources = config.data.train;
  if (sources.size() < 2 ||
      std::ranges::none_of(sources, [](const auto& it) { return it.weight.has_value(); }))
    return {};
  std::vector<double> weights;
  for (const data::DataSource& source : sources) weights.push_back(source.weight.value_or(1));
  return weights;
}

}  // namespace sluice::train
