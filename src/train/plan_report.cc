#include "src/train/plan_report.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include <nlohmann/json.hpp>

#include "sluice/core/file.h"
#include "sluice/core/log.h"
#include "src/checkpoint/directory.h"
#include "src/checkpoint/writer.h"
#include "src/model/model.h"
#include "src/plan/memory_table.h"
#include "src/plan/planner.h"
#include "src/plan/probe/machine.h"
#include "src/plan/step_time.h"
#include "src/train/deepspeed.h"

namespace sluice {
namespace {

// "host", or "40% device + 60% host".
std::string in_words(const Json& choice) {
  if (choice.is_string()) return choice;
  std::vector<std::string> parts;
  for (const auto& [name, share] : choice.items()) {
    parts.push_back(str(std::lround(100 * share.get<double>()), "% ", name));
  }
  return join(parts, " + ");
}

// Where there is no GPU, a device budget of a GPU's size says that the plan is for one elsewhere.
DeviceKind device_to_plan_for(const Config& config) {
  const bool gpu = Device::count_gpus() > 0 || config.memory.device_budget >= kGiB;
  return config.train.device.value_or(gpu ? DeviceKind::kCuda : DeviceKind::kCpu);
}

std::vector<std::string> list_assumptions(const Config& config, const ModelLayout& model,
                                          const Machine& machine) {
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
  const bool has_files = !config.data.train.empty() && config.data.train[0] != "random";
  if (has_files && !config.data.sequence_length) {
    add("the plan is for rows of ", format_count(model.sequence_length), " tokens, and ",
        "a longer chat would lengthen them. `sluice prepare` gives the run's ",
        "data.sequence_length");
  }
  return found;
}

int64_t export_bytes(const Config& config, const ModelSource& source, const ModelLayout& model) {
  if (!config.exported.at_end) return 0;
  const int64_t element = size_of(config.exported.dtype.value_or(model.precision));
  const int64_t trained = model.count_trained_parameters();
  if (export_kind(source, config) != ExportKind::kMerged) return trained * element;
  // The adapters are written first, and then merged from that file.
  return (trained * size_of(DType::kFp32)) + ((model.count_parameters() - trained) * element);
}

// `model` may be a link to another disk.
int64_t export_bytes_on_outputs_disk(const Config& config, const ModelSource& source,
                                     const ModelLayout& model) {
  const bool is_beside = file_system_of(config.output + "/model") == file_system_of(config.output);
  return is_beside ? export_bytes(config, source, model) : 0;
}

// The most that are on disk at once beyond those there now. One is pruned only when the next is
// whole.
int64_t count_new_checkpoints(const Config& config, int64_t steps_done, int64_t total_steps) {
  const CheckpointConfig& saving = config.checkpoint;
  const int64_t last = std::min(total_steps, config.train.stop_after.value_or(total_steps));
  if (last <= steps_done) return 0;
  const auto multiples = [&](int64_t of) { return ((last - 1) / of) - (steps_done / of); };
  int64_t saves = saving.at_end || last < total_steps || config.train.max_time ? 1 : 0;
  if (saving.every) saves += multiples(std::max<int64_t>(1, saving.every->steps));
  int64_t lasting = 0;
  if (saving.keep_every && saving.every && saving.every->steps > 0) {
    lasting = multiples(std::lcm(*saving.keep_every, saving.every->steps));
  }
  const int64_t there =
      std::min(std::ssize(CheckpointDirectory(config.output).steps()), saving.keep);
  return std::min(saves, saving.keep + 1 - there + lasting);
}

}  // namespace

std::string describe_model(const Architecture& architecture, const ModelLayout& model) {
  const int64_t all = model.count_parameters();
  const int64_t trained = model.count_trained_parameters();
  const StateFormat state = *model.units[model.trained_units().at(0)].format.state;
  return str("Model: ", architecture.model_type, ", ", architecture.layers.size(), " layers, ",
             format_count(all), " parameters",
             trained < all ? str(" (", format_count(trained), " of them trained)") : "", ", ",
             model.precision_name(),
             state != StateFormat::kFp32 ? str(" with ", name_of(state), " state") : "");
}

std::string describe_plan(const ModelLayout& model, const Plan& plan, const Machine& machine) {
  const Json choices = describe(plan, model);
  std::string text =
      str("Plan: ", plan.split.sweeps(), " sweep(s) of ", plan.split.sweep, " micro-batch(es) of ",
          plan.split.micro_batch, " row(s); overlap: ", name_of(plan.overlap), "\n");
  for (const char* role : {"weights", "gradients", "optimizer", "activations"}) {
    text += str("  ", role, ": ", in_words(choices[role]), "\n");
  }
  if (plan.generation.sequences > 0) {
    text +=
        str("  generation: ", plan.generation.sequences, " sequence(s) at once, with a cache of ",
            format_bytes(plan.generation.sequences * cache_bytes(model)), "; the weights ",
            plan.generation.gathered ? "stay gathered"
                                     : "do not fit gathered, so they are streamed for each token",
            "\n");
  }
  const StepTime time = predict_step_time(model, plan, machine);
  return text + str(memory_table(model, plan, machine.budgets), "\nPredicted step",
                    plan.generation.sequences > 0 ? ", without generation" : "", ": ",
                    format_fixed(time.seconds, 3), " s, limited by ", time.limit);
}

void require_disk_space(const Config& config, const ModelSource& source, const ModelLayout& model,
                        const Plan& plan, const Machine& machine, int64_t steps_done,
                        int64_t total_steps) {
  const std::vector<std::string>& folders = config.memory.nvme_paths;
  const int64_t beside = std::ranges::count_if(folders, [&](const std::string& it) {
    return file_system_of(it) == file_system_of(config.output);
  });
  const int64_t swap = beside == 0 ? 0
                                   : predict_bytes(model, plan)[Tier::kNvme] *
                                         machine.ranks_per_node / std::ssize(folders) * beside;
  const int64_t free = free_disk_bytes(config.output);
  const int64_t count = count_new_checkpoints(config, steps_done, total_steps);
  const int64_t each = checkpoint_bytes(model, plan.ranks);
  const int64_t exported = export_bytes_on_outputs_disk(config, source, model);
  const int64_t room = free - exported - swap;
  if (room < 0 || count > room / each) {
    throw InputError("the disk of ", config.output, " has ", format_bytes(free),
                     " free, but the run ", "needs ", count, " checkpoint(s) of ",
                     format_bytes(each), ", ", format_bytes(exported), " for the export and ",
                     format_bytes(swap),
                     " for swapping. Name another output, lower checkpoint.keep, ",
                     "or set checkpoint.at_end or export.at_end to false");
  }
}

bool has_room_for_another_checkpoint(const Config& config, const ModelSource& source,
                                     const ModelLayout& model, int ranks) {
  // Unless it displaces an old one, it is still there when the next is written.
  const bool displaces =
      std::ssize(CheckpointDirectory(config.output).steps()) >= config.checkpoint.keep;
  return free_disk_bytes(config.output) >= ((displaces ? 1 : 2) * checkpoint_bytes(model, ranks)) +
                                               export_bytes_on_outputs_disk(config, source, model);
}

std::string report_plan(Config config, const PlanQuery& query) {
  if (query.nodes > query.ranks) {
    throw InputError("--nodes is ", query.nodes, ", more than the ", query.ranks,
                     " rank(s). --ranks counts those of all nodes together");
  }
  const DeviceKind device = device_to_plan_for(config);
  const ModelSource source = ModelSource::locate(config.model, HubFiles::kDescription);
  const Architecture architecture = architecture_of(source, config);
  const ModelLayout model =
      Model(architecture, options_of(architecture, config, device, query.ranks)).layout;
  const Machine machine = assume_machine(
      {device, query.ranks, query.nodes, query.threads_per_node, model.sequence_parallel},
      config.memory);
  relax_deepspeed(config, model, machine);
  const std::vector<std::string> assumptions = list_assumptions(config, model, machine);
  if (!query.as_json) std::ranges::for_each(assumptions, log::warning<std::string>);
  const Plan plan = make_plan(model, machine, config.plan_request());

  const StepTime time = predict_step_time(model, plan, machine);
  const double rate =
      static_cast<double>(config.train.global_batch * model.row_length()) / time.seconds;
  if (query.as_json) {
    return to_text({{"plan", describe(plan, model)},
                    {"predicted_bytes", predict_bytes(model, plan).to_json()},
                    {"budget_bytes", machine.budgets.to_json()},
                    {"parameters", model.count_parameters()},
                    {"trained_parameters", model.count_trained_parameters()},
                    {"ranks", query.ranks},
                    {"nodes", query.nodes},
                    {"checkpoint_bytes", checkpoint_bytes(model, query.ranks)},
                    {"export_bytes", export_bytes(config, source, model)},
                    {"predicted_step_seconds", time.seconds},
                    {"predicted_tokens_per_second", rate},
                    {"limit", time.limit},
                    {"assumptions", assumptions},
                    {"rates", machine.rates.to_json()}},
                   2);
  }
  const bool measured = std::filesystem::exists(Rates::file(device));
  return str(
      describe_model(architecture, model), "\nRanks: ", query.ranks, " on ", query.nodes,
      " node(s), with train.device=", name_of(device), "\n", describe_plan(model, plan, machine),
      " (", format_count(std::llround(rate)), " tokens/s with full rows, from ",
      measured ? "this host's rates" : "built-in rates; `sluice doctor` measures this host's",
      ")\nDisk: ", format_bytes(checkpoint_bytes(model, query.ranks)), " for each checkpoint, ",
      format_bytes(export_bytes(config, source, model)), " for the export");
}

}  // namespace sluice
