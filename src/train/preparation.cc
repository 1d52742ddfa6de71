#include "src/train/preparation.h"

#include <algorithm>
#include <ctime>
#include <iomanip>
#include <iterator>
#include <numeric>
#include <set>

#include "sluice/core/log.h"
#include "src/checkpoint/directory.h"
#include "src/data/chat_template.h"
#include "src/data/tokenizer_files.h"
#include "src/kernels/fp8.h"
#include "src/kernels/tensor.h"
#include "src/model/model.h"
#include "src/plan/planner.h"
#include "src/plan/probe/machine.h"
#include "src/train/data_use.h"
#include "src/train/deepspeed.h"
#include "src/train/plan_report.h"

namespace sluice {
namespace {

std::string today() {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  return str(std::put_time(localtime_r(&now, &local), "%F"));
}

}  // namespace

Preparation::Preparation(World& job, Config& settings,
                         const std::shared_ptr<const Checkpoint>& verified)
    : world(job), config(settings), device(world.open_device(config.train.device)) {
  world.together([&] {
    if (!verified) return;
    const std::optional<AdapterConfig> saved = AdapterConfig::find(verified->folder());
    config.lora = saved ? saved->lora : LoraConfig();
    if (saved || config.objective.has_reference()) return;
    config.model.path = verified->folder();
    stand_in_ = verified;
  });
  source = ModelSource::deserialize(world.on_first_rank([&] {
    const ModelSource found = ModelSource::locate(config.model, HubFiles::kAll);
    origin = ModelOrigin::read(found.config_json, found.tokenizer, found.adapters);
    return found.serialize();
  }));
  world.together([&] { architecture = architecture_of(source, config); });
}

void Preparation::build_model(Use use) {
  world.together([&] {
    config.objective.sampling.validate(architecture.vocabulary);
    config.samples.sampling.validate(architecture.vocabulary);
    options_ = options_of(architecture, config, device->kind(), world.size());
    options_.frozen = use == Use::kGenerating;
    options_.fp8 = options_.fp8 && use != Use::kGenerating;
    if (options_.fp8) kernels::require_fp8(torch_device(*device));
    make_model();
  });
}

void Preparation::make_model() {
  model = std::make_unique<Model>(architecture, options_);
  if (options_.sequence_length > architecture.max_positions) {
    origin.longer_rows = options_.sequence_length;
  }
  const TensorMap base = TensorMap::of_base(layout());
  if (weights) {
    weights = weights->laid_out_as(base);
  } else {
    weights = stand_in_ ? InitialState::from_checkpoint(base, stand_in_)
                        : source.open(layout(), config.train.seed, world.rank(), world.size());
  }
  if (!config.lora.enabled) return;
  adapter = {.base = source.name,
             .lora = config.lora,
             .transposed = architecture.family == Family::kGpt2,
             .base_identity = {{weights->checksum(), config.train.seed, source.is_plain_folder()}}};
  adapter->lora.targets = model->lora_targets;
  TensorMap::of_trained(layout()).for_each([&](const NamedTensor& tensor) {
    if (!tensor.name.ends_with(kAdapterTokenRows)) return;
    const std::string matrix = adapted_tensor(tensor.name);
    adapter->tokens[matrix.substr(0, matrix.rfind('.'))] = *config.lora.tokens;
  });
}

void Preparation::identify_base(std::optional<uint64_t> part, const Progress& progress) {
  if (base_digest) return;
  base_digest = "";
  if (source.is_random()) return;
  world.together([&] {
    if (!part) part = weights->digest(world.rank(), world.size(), progress);
  });
  const std::vector<uint64_t> parts = world.all_gather(*part);
  base_digest = Checksum::to_hex(std::accumulate(parts.begin(), parts.end(), uint64_t{0}));
  if (adapter) adapter->base_identity->digest = *base_digest;
}

Preparation::~Preparation() = default;

const ModelLayout& Preparation::layout() const { return model->layout; }

InitialState Preparation::state_at(const std::shared_ptr<const Checkpoint>& checkpoint) const {
  const TensorMap trained = TensorMap::of_trained(layout());
  if (!adapter) return checkpoint ? InitialState::from_checkpoint(trained, checkpoint) : *weights;
  if (!checkpoint) {
    const RandomKey key = RandomKey(config.train.seed).with("weights");
    return weights->beside(
        weights->new_adapters(trained, key, config.lora.tokens.value_or(std::vector<int64_t>())));
  }
  require_base_of(checkpoint->folder(), *weights);
  return weights->beside(InitialState::from_checkpoint(trained, checkpoint));
}

bool Preparation::has_random_data() const {
  return config.data.train == std::vector<std::string>{"random"};
}

void Preparation::choose_plan(const std::optional<BatchSplit>& earlier) {
  machine = probe_machine(world, *device, config.memory, layout().sequence_parallel);
  earlier_split_ = earlier;
  has_plan_ = true;
  make_plan_again();
}

void Preparation::make_plan_again() {
  if (!has_plan_) return;
  world.together([&] {
    relax_deepspeed(config, layout(), machine);
    PlanRequest request = config.plan_request();
    if (earlier_split_ && !request.micro_batch && !request.sweep) {
      request.micro_batch = earlier_split_->micro_batch;
      request.sweep = earlier_split_->sweep;
      try {
        plan = make_plan(layout(), machine, request);
        return;
      } catch (const InputError&) {
        log::warning("the checkpoint's batch split does not fit any more, so results will agree ",
                     "with an unbroken run only to rounding");
      }
    }
    plan = make_plan(layout(), machine, config.plan_request());
  });
}

void Preparation::plan_for(const PlanRequest& request) {
  machine = probe_machine(world, *device, config.memory, layout().sequence_parallel);
  world.together([&] { plan = make_plan(layout(), machine, request); });
}

bool Preparation::has_chat_template() const {
  return config.data.chat_template || corpus.notes.chats > 0 || has_own_template(source.tokenizer);
}

Prompting Preparation::tokenize(const Json& prompts, bool as_chat) const {
  Prompting found;
  const Json ids = Json::parse(world.on_first_rank([&] {
    if (!prompts.empty() || source.tokenizer == kByteTokenizer ||
        find_tokenizer_json(source.tokenizer)) {
      found = tokenize_prompts({prompts, as_chat, source.tokenizer, architecture.vocabulary},
                               config.data);
    }
    for (const int64_t id : end_tokens()) found.end_tokens.push_back(narrow<int32_t>(id));
    return to_text(Json::array({found.prompts, found.end_tokens}));
  }));
  return {ids[0], ids[1], world.broadcast(found.detokenizer)};
}

std::vector<int64_t> Preparation::end_tokens() const {
  std::vector<int64_t> ids;
  // A bare number is a list of one to iterate over, and null an empty one.
  for (const Json& id :
       generation_config_of(origin.config, origin.generation).value("eos_token_id", Json())) {
    if (id.is_number_integer()) ids.push_back(id);
  }
  return ids;
}

void Preparation::lengthen_rows(int64_t wanted) {
  const int64_t usual = options_.sequence_length;
  if (wanted <= usual) return;
  const auto use = [&](int64_t length) {
    options_.sequence_length = length;
    world.together([&] { make_model(); });
    make_plan_again();
  };
  try {
    use(wanted);
  } catch (const InputError&) {
    const int64_t fitting = longest_row_that_fits(usual, wanted);
    log::warning("the longest record needs rows of ", format_count(wanted), " tokens, but in this ",
                 "memory they can have only ", format_count(fitting));
    use(fitting);
  }
}

int64_t Preparation::longest_row_that_fits(int64_t fits, int64_t too_long) const {
  constexpr int64_t kCloseEnough = 64;
  ModelOptions options = options_;
  while (too_long - fits > kCloseEnough) {
    options.sequence_length = std::midpoint(fits, too_long);
    const bool has_room =
        has_plan(Model(architecture, options).layout, machine, config.plan_request());
    (has_room ? fits : too_long) = options.sequence_length;
  }
  return fits;
}

// A model that does not stop where a turn ends has not been trained on such chats.
void Preparation::choose_trained_tokens() {
  config.lora.tokens =
      Json::parse(world.on_first_rank([&] {
        const std::vector<int64_t> known = end_tokens();
        const auto is_new = [&](int64_t id) { return std::ranges::count(known, id) == 0; };
        const std::optional<int32_t> turn_end = corpus.notes.turn_end;
        std::set<int64_t> ids;
        if (config.objective.type == ObjectiveType::kLm && turn_end && is_new(*turn_end)) {
          ids.insert(*turn_end);
          std::ranges::copy_if(corpus.notes.markers, std::inserter(ids, ids.end()), is_new);
        }
        return to_text(ids);
      })).get<std::vector<int64_t>>();
  if (config.lora.tokens->empty()) return;
  options_.lora = config.lora;
  world.together([&] { make_model(); });
  make_plan_again();
}

void Preparation::open_data() {
  if (sampler) return;
  const TrainSettings& train = config.train;
  const std::string date = world.on_first_rank([&] {
    return prints_date(config.data, source.tokenizer) ? config.data.template_date.value_or(today())
                                                      : "";
  });
  if (!date.empty()) config.data.template_date = date;

  CorpusContext context = corpus_context(config, source, architecture, layout().sequence_length);
  const std::string ticket =
      world.on_first_rank([&] { return prepare_corpus(config.data, context); });
  if (!config.data.sequence_length) {
    const int64_t needed =
        std::stoll(world.on_first_rank([&] { return str(needed_row_length(context, ticket)); }));
    lengthen_rows(automatic_sequence_length(needed, architecture.max_positions));
    context.sequence_length = layout().sequence_length;
  }
  world.on_first_rank([&] {
    dropped = review_corpus(config.data, context, ticket);
    return "";
  });
  world.together([&] {
    corpus = open_corpus(config.data, context, ticket);
    require_room_for_batch(config, *corpus.train, world.size() / layout().sequence_parallel,
                           world.local_size());
  });
  if (config.lora.enabled && !config.lora.tokens) choose_trained_tokens();

  std::optional<RandomKey> order;
  if (config.data.shuffle && !has_random_data()) order = RandomKey(train.seed).with("order");
  sampler.emplace(corpus.train->counts().rows, config.rows_per_batch(), order);
  total_steps = count_steps(config, *corpus.train);
  world.on_first_rank([&] {
    save_chat_settings(config.data, corpus.notes, source.tokenizer, origin.config, origin.tokenizer,
                       origin.generation);
    return "";
  });
}

std::string Preparation::describe_weights() const {
  const std::string name = config.model.path.value_or("");
  if (!source.adapters.empty()) return name + ", merged into its base";
  if (!source.weights) return "random weights for " + name;
  return find_checkpoint(*source.weights) ? source.weights->string() : name;
}

void Preparation::announce(int64_t steps_done) const {
  log::info(describe_model(architecture, layout()), ", from ", describe_weights());
  if (adapter && !config.exported.merge_lora && !source.is_plain_folder()) {
    log::info(
        "PEFT cannot load model.path as a base, so the export will have the adapters merged in");
  }
  if (adapter && !adapter->tokens.empty()) {
    log::info("Beside the adapters, the rows of ", config.lora.tokens->size(),
              " token(s) are trained: ", join(*config.lora.tokens));
  }
  log::info("Ranks: ", machine.ranks, " on ", device->name(), ", with ", machine.threads,
            " thread(s) each",
            layout().sequence_parallel > 1
                ? str("; teams of ", layout().sequence_parallel, " share each row")
                : "");
  log::info(describe_plan(layout(), plan, machine));

  announce_data(corpus, config, layout().sequence_length);
  if (steps_done >= total_steps) {
    log::info("No steps are left to train in ", config.output, "\n");
    return;
  }
  const int64_t per_epoch = steps_per_epoch(config, *corpus.train);
  log::info("Training for ",
            steps_done > 0 ? str("the last ", format_count(total_steps - steps_done), " of ") : "",
            format_count(total_steps), " steps (",
            format_fixed(static_cast<double>(total_steps) / static_cast<double>(per_epoch), 2),
            " epochs) into ", config.output, "\n");
}

}  // namespace sluice
