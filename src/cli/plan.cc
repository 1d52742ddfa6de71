// `sluice plan`, which needs neither a GPU nor weights.
#include <algorithm>
#include <cmath>
#include <iostream>
#include <memory>
#include <utility>
#include <vector>

#include "src/checkpoint/writer.h"
#include "src/cli/command.h"
#include "src/data/encode/cache.h"
#include "src/data/sources/dataset_library.h"
#include "src/data/sources/files.h"
#include "src/formats/weight_files.h"
#include "src/plan/memory.h"
#include "src/plan/mesh.h"
#include "src/plan/planner.h"
#include "src/plan/probe/machine.h"
#include "src/plan/step_time.h"
#include "src/train/advice.h"
#include "src/train/announce.h"
#include "src/train/disk_space.h"

namespace sluice::cli {
namespace {

struct PlanQuery {
  int ranks = 1;
  int nodes = 1;
  std::optional<std::string> gpu;
  bool reads_any_data = false;
  bool as_json = false;
};

// Where there is no GPU, a device budget of a GPU's size says that the plan is for one elsewhere.
DeviceKind device_to_plan_for(const config::Config& config) {
  const bool gpu = Device::count_gpus() > 0 || config.memory.device_budget >= kGiB;
  return config.train.device.value_or(gpu ? DeviceKind::kCuda : DeviceKind::kCpu);
}

const plan::Gpu& require_gpu_for(const config::Config& config, const std::string& name) {
  const plan::Gpu& gpu = plan::Gpu::named(name);
  if (config.train.device == DeviceKind::kCpu)
    throw InputError("--gpu is given, but train.device is cpu. Remove one of them");
  if (config.train.precision == config::Precision::kFp8 && !gpu.has_fp8)
    throw InputError("train.precision is fp8, which the ", gpu.name, " does not have. Use bf16");
  return gpu;
}

std::vector<std::string> assumptions_of(const plan::Gpu& gpu, const config::Config& config,
                                        const plan::Machine& machine) {
  const plan::Rates& rates = machine.rates;
  const auto giga = [](double rate) { return format_count(std::llround(rate / 1e9)); };
  std::vector<std::string> all{
      str("each rank has one ", gpu.name, ", and may use ",
          format_bytes(machine.budgets[Tier::kDevice]), " of it (memory.device_budget)"),
      str("each rank has ", machine.threads, " cores and ",
          format_bytes(machine.budgets[Tier::kHost]), " of host memory (memory.host_budget)"),
      str("the GPU reaches ", giga(rates.gemm_flops / 1e3), " TFLOP/s in GEMMs, ",
          giga(rates.attention_flops / 1e3), " in attention, ", giga(rates.device_bytes),
          " GB/s in its memory and ", giga(rates.link_bytes), " GB/s over PCIe",
          gpu.name == "h100"
              ? ", as measured on one"
              : ", which are the shares of its maker's figures that an H100 reaches"),
      str("a core updates ", format_fixed(rates.update_per_thread / 1e9, 1),
          " billion parameters a second, and a node at most ", giga(rates.update_per_node))};
  if (machine.ranks > 1) {
    all.push_back(str("collectives move ", giga(rates.node_collective_bytes), " GB/s over ",
                      gpu.nvlink_bytes > 0 ? "NVLink" : "PCIe", " and ", giga(rates.network_bytes),
                      " GB/s between nodes"));
  }
  all.push_back(config.memory.nvme_paths.empty()
                    ? "nothing is swapped to disk (memory.nvme_paths)"
                    : str("each rank has this machine's ",
                          format_bytes(machine.budgets[Tier::kNvme]), " of disk, and a node reads ",
                          giga(rates.disk_read_bytes), " GB/s"));
  return all;
}

std::vector<std::string> list_assumptions(const config::Config& config,
                                          const plan::Machine& machine) {
  std::vector<std::string> found;
  const auto add = [&](const auto&... parts) { found.push_back(str(parts...)); };
  const bool is_elsewhere = machine.device == DeviceKind::kCuda && Device::count_gpus() == 0;
  if (is_elsewhere && !config.memory.host_budget) {
    add("the plan is for a GPU that is not here, but with this machine's free memory: ",
        format_bytes(machine.budgets[Tier::kHost]), " a rank. Give the other machine's ",
        "as memory.host_budget");
  }
  if (is_elsewhere && !config.memory.nvme_paths.empty()) {
    add("the plan is for a GPU that is not here, but with the room that ",
        "memory.nvme_paths have on this machine: ", format_bytes(machine.budgets[Tier::kNvme]),
        " a rank");
  }
  return found;
}

bool is_quick_to_read(const data::DataSources& sources, const std::string& key,
                      const data::DataConfig& config) {
  constexpr int64_t kMostBytes = 128 * kMiB;
  for (const data::DataSource& source : sources) {
    for (const std::string& name : source.paths) {
      if (data::is_unstored_dataset(name, key, data::cache_folder(config.cache))) return false;
    }
  }
  int64_t bytes = 0;
  for (const data::SourceFile& file : data::find_sources(sources, config, key).files) {
    std::error_code not_regular;
    bytes += narrow<int64_t>(
        std::min<uintmax_t>(std::filesystem::file_size(file.path, not_regular), kMostBytes));
  }
  return bytes < kMostBytes;
}

void require_quick_to_read(const data::DataConfig& config) {
  for (const auto& [sources, key] :
       {std::pair(&config.train, "data.train"), std::pair(&config.eval.sources, "data.eval")}) {
    if (data::is_random(*sources, key) || is_quick_to_read(*sources, key, config)) continue;
    throw InputError(key,
                     " may take long to read. With --read-data, the plan follows its real lengths");
  }
}

// Tokenizes it as the run would, which then finds that in the cache. It sets the rows' `length`.
runtime::TrainingData open_data(const config::Config& config, const runtime::ModelSource& source,
                                const models::Architecture& architecture, int64_t& length) {
  data::CorpusContext context = train::corpus_context(config, source, architecture, length);
  const std::string ticket = train::prepare_alone(config, architecture, context);
  length = context.sequence_length;
  return train::in_batches(config, data::open_corpus(config.data, context, ticket));
}

// Data that cannot be read is one more of the `assumptions`.
std::optional<runtime::TrainingData> find_data(const config::Config& config, const PlanQuery& query,
                                               const runtime::ModelSource& source,
                                               const models::Architecture& architecture,
                                               int64_t& length,
                                               std::vector<std::string>& assumptions) {
  try {
    if (config.data.train.empty() || train::has_random_data(config)) return std::nullopt;
    if (!query.reads_any_data) require_quick_to_read(config.data);
    return open_data(config, source, architecture, length);
  } catch (const InputError& error) {
    assumptions.push_back(str("the plan is for full rows of ", format_count(length),
                              " tokens, since ", error.what()));
    return std::nullopt;
  }
}

std::string report_plan(World& world, config::Config config, const PlanQuery& query) {
  if (query.nodes > query.ranks) {
    throw InputError("--nodes is ", query.nodes, ", more than the ", query.ranks,
                     " rank(s). --ranks counts those of all nodes together");
  }
  const plan::Gpu* gpu = query.gpu ? &require_gpu_for(config, *query.gpu) : nullptr;
  const DeviceKind device = gpu != nullptr ? DeviceKind::kCuda : device_to_plan_for(config);
  const runtime::ModelSource source =
      runtime::ModelSource::locate(train::model_request(config), data::HubFiles::kDescription);
  config = train::with_adapters_settings(config, source);
  const models::Architecture architecture = source.described();
  nn::DecoderOptions options = train::options_of(architecture, config, device, query.ranks);
  const plan::Machine machine = plan::assume_machine(
      {device, query.ranks, query.nodes, world.threads(), options.all_to_all_ranks(), gpu},
      config.memory);
  std::vector<std::string> assumptions =
      gpu != nullptr ? assumptions_of(*gpu, config, machine) : list_assumptions(config, machine);
  if (architecture.packing && source.weights && formats::has_model_weights(*source.weights)) {
    const nn::Decoder decoder(architecture, options);
    options = source.packed_as_stored(architecture, options,
                                      source.open(decoder.layout(), architecture, /*seed=*/0));
  } else if (architecture.packing && source.weights && config.lora.enabled) {
    assumptions.emplace_back(
        "the plan takes all of the model's projections to be quantized, since its weights are not "
        "here");
  }
  const std::optional<runtime::TrainingData> data =
      find_data(config, query, source, architecture, options.sequence_length, assumptions);
  if (gpu != nullptr && config.data.train.empty()) {
    assumptions.push_back(str("a step has ", config.train.global_batch, " full rows of ",
                              format_count(options.sequence_length),
                              " tokens (train.global_batch, data.sequence_length, data.train)"));
  }
  if (gpu != nullptr) log::info("Assumed:\n  ", join(assumptions, "\n  "));
  if (gpu == nullptr && !query.as_json)
    std::ranges::for_each(assumptions, log::warning<std::string>);

  plan::ModelLayout model = models::layout_of(architecture, options);
  config = config::relax_deepspeed(config, model, machine);
  plan::PlanRequest request = config.plan_request();
  if (data) {
    const int64_t steps = train::count_steps(config, *data->corpus.train);
    request = train::with_data(world, request, config, model, *data, steps, query.ranks);
    model = models::layout_of(architecture,
                              train::with_fewest_tiles(architecture, options, machine, request));
  }
  const plan::Plan plan = train::plan_or_advise(config, architecture, model, machine, request);

  const plan::StepTime time = plan::predict_step_time(model, plan, machine);
  const int64_t rows = plan.data.has_full_rows
                           ? request.global_batch
                           : std::min(request.global_batch, data->corpus.train->counts().rows);
  const double rate = static_cast<double>(rows * plan.data.usual.longest) / time.seconds;
  if (query.as_json) {
    return to_text({{"plan", plan::describe(plan, model)},
                    {"implementation", name_of(source.implementation)},
                    {"predicted_bytes", plan::predict_bytes(model, plan).to_json()},
                    {"budget_bytes", machine.budgets.to_json()},
                    {"parameters", model.count_parameters()},
                    {"trained_parameters", model.count_trained_parameters()},
                    {"ranks", query.ranks},
                    {"nodes", query.nodes},
                    {"checkpoint_bytes", checkpoint::checkpoint_bytes(model, plan.mesh.shards)},
                    {"export_bytes", train::export_bytes(config, source, model)},
                    {"predicted_step_seconds", time.seconds},
                    {"predicted_tokens_per_second", rate},
                    {"limit", time.limit},
                    {"network_bytes", std::llround(time.network_bytes)},
                    {"assumptions", assumptions},
                    {"rates", machine.rates.to_json()}},
                   2);
  }
  train::warn_of_idle_ranks(model, machine.ranks, config.train.global_batch);
  const char* rates = std::filesystem::exists(plan::Rates::file(device))
                          ? "this host's rates"
                          : "built-in rates; `sluice doctor` measures this host's";
  return str(train::describe_model(architecture, model), "\nRanks: ", query.ranks, " on ",
             query.nodes, " node(s), with train.device=", name_of(device), "\n",
             train::describe_plan(model, plan, machine), " (", format_count(std::llround(rate)),
             " tokens/s", plan.data.has_full_rows ? " with full rows" : "", ", from ",
             gpu != nullptr ? "the rates above" : rates,
             ")\nDisk: ", format_bytes(checkpoint::checkpoint_bytes(model, plan.mesh.shards)),
             " for each checkpoint, ", format_bytes(train::export_bytes(config, source, model)),
             " for the export");
}

}  // namespace

void add_plan(CLI::App& app) {
  const auto config = std::make_shared<ConfigArguments>();
  const auto query = std::make_shared<PlanQuery>();
  CLI::App* command =
      app.add_subcommand("plan", "Predict a run's memory and time, with no GPU or weights");
  config->add_to(*command)->required(false);
  command->add_option("--gpu", query->gpu, "Plan for one of " + join(plan::Gpu::names()));
  command->add_option("--ranks", query->ranks, "Ranks on all nodes together")
      ->check(CLI::Range(1, plan::kMaxRanks));
  command->add_option("--nodes", query->nodes, "Nodes")->check(CLI::Range(1, plan::kMaxRanks));
  command->add_flag("--read-data", query->reads_any_data, "Tokenize the data, however large it is");
  command->add_flag("--json", query->as_json, "Print JSON");
  command->callback([config, query] {
    if (config->file.find('=') != std::string::npos && !std::filesystem::exists(config->file))
      config->overrides.insert(config->overrides.begin(), std::exchange(config->file, ""));
    config->start_python_if_needed();
    if (query->as_json) log::set_level(log::Level::kWarning);  // progress shares standard output
    World world;
    std::cout << report_plan(world, config->load(query->ranks, !query->as_json), *query) << '\n';
  });
}

}  // namespace sluice::cli
