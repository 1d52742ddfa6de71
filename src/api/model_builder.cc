#include "sluice/library/model_builder.h"

#include <algorithm>
#include <optional>
#include <set>
#include <utility>

#include <ATen/ops/zeros.h>

#include "core/fields.h"
#include "sluice/core/error.h"
#include "src/api/model_spec.h"
#include "src/kernels/tensor.h"
#include "src/plan/batch_split.h"

namespace sluice {
namespace {

// Options made in C++ have passed no codec yet. Returns them as text, for the ranks to compare.
std::string validate(TrainingOptions options) {
  Fields fields;
  const auto rows = codec::integer(1, int64_t{1} << 24U);
  fields.add("rows", options.rows, rows, "");
  fields.add("micro_batch", options.micro_batch, codec::or_auto(rows), "");
  fields.add("sweep", options.sweep, codec::or_auto(codec::integer(1, plan::kMaxSweep)), "");
  fields.add("device", options.device, codec::or_auto(codec::choice<DeviceKind>()), "");
  fields.add("precision", options.precision,
             codec::or_auto(codec::choice<DType>({DType::kFp32, DType::kBf16, DType::kFp16})), "");
  fields.add("keep_checkpoints", options.keep_checkpoints, codec::integer(1), "");
  options.optimizer.declare(fields);
  options.scaler.declare(fields);
  options.memory.declare(fields);
  fields.read(fields.to_json(), "the TrainingOptions");
  options.optimizer.overlap_for(options.precision == DType::kFp16);
  options.scaler.validate();
  options.memory.validate();
  options.memory.nvme_paths.clear();  // each node may have its own
  return to_text(fields.to_json(), 1);
}

std::string outline(const Stage& stage) {
  std::string text = stage.name;
  for (const auto* members : {&stage.parameters, &stage.buffers}) {
    for (const auto& [name, tensor] : *members) {
      text += sluice::str("\n", name, " ", tensor.scalar_type(), tensor.sizes(),
                          tensor.requires_grad() ? "" : " untrained");
    }
  }
  return text;
}

void require_usable(const Stage& stage, const ModelSpec& so_far) {
  if (stage.name.empty() ||
      std::ranges::count(so_far.layout.blocks, stage.name, &plan::BlockLayout::name) > 0) {
    throw InputError("the name ", to_text(stage.name),
                     " is empty or taken; give each stage its own");
  }
  std::set<std::string> names;
  for (const auto& [name, tensor] : stage.parameters) {
    if (so_far.refs.contains(name) || !names.insert(name).second) {
      throw InputError("two parameters are called ", name, ". Rename one, or its stage");
    }
    if (so_far.sharded.contains(tensor.unsafeGetTensorImpl())) continue;
    if (!tensor.is_floating_point() || tensor.numel() == 0) {
      throw InputError("the parameter ", name, " is ", tensor.toString(), tensor.sizes(),
                       "; expected floating-point numbers. A module can serve only one model");
    }
  }
}

Buffer bytes_of(const at::Tensor& tensor) {
  return {tensor.data_ptr(), narrow<int64_t>(tensor.nbytes())};
}

// A copy on the host.
at::Tensor of_first_rank(World& world, const at::Tensor& tensor, at::ScalarType type) {
  at::Tensor copy = tensor.detach().to(at::kCPU, type, /*non_blocking=*/false, /*copy=*/true,
                                       at::MemoryFormat::Contiguous);
  if (copy.numel() > 0) world.broadcast(bytes_of(copy));
  return copy;
}

std::vector<at::Tensor> on_device(std::span<const at::Tensor> values, const ModelSpec& model) {
  std::vector<at::Tensor> moved;
  for (const at::Tensor& value : values) {
    moved.push_back(
        api::for_compute(value, kernels::torch_device(*model.device), model.layout.precision));
  }
  return moved;
}

// Makes a unit of the stage's new parameters that are `frozen`, or of the others, and keeps this
// rank's shard of their `values`.
void add_unit(ModelSpec& model, const Stage& stage, std::span<const at::Tensor> values,
              bool frozen) {
  plan::ModelLayout& layout = model.layout;
  std::optional<int> unit;
  std::vector<std::pair<plan::ParameterId, Buffer>> added;
  for (size_t i = 0; i < values.size(); ++i) {
    const auto& [name, tensor] = stage.parameters[i];
    const c10::TensorImpl* identity = tensor.unsafeGetTensorImpl();
    if (tensor.requires_grad() == frozen || model.sharded.contains(identity)) continue;
    if (!unit)
      unit = layout.add_unit(
          frozen ? stage.name + " (frozen)" : stage.name,
          {layout.precision, frozen ? std::nullopt : std::optional(model.options.optimizer.state)});
    const std::vector<int64_t> shape = tensor.sizes().vec();
    const plan::ParameterId id =
        layout.add_parameter(*unit, {{name, shape.empty() ? std::vector<int64_t>{1} : shape}});
    model.sharded[identity] = {id, shape};
    added.emplace_back(id, kernels::buffer_of(values[i]));
    if (frozen) model.constants.add(kernels::buffer_of(values[i]));
  }
  if (!unit) return;

  const int64_t count = layout.units[*unit].shard_elements(model.world.size());
  const Buffer shard{model.shards.emplace_back(count).data(), count, DType::kFp32};
  for (const std::pair<plan::ParameterId, Buffer>& it : added) {
    const auto copy = [&](int64_t start, Buffer part) {
      convert(part, it.second.slice(start, part.elements));
    };
    layout.at(it.first).tensors[0].visit_part_in(model.world.rank() * count, shard, copy);
  }
}

// The stage's block. Its parameters are left empty, and its buffers on the device.
void adopt(ModelSpec& model, Stage stage, std::span<const at::Tensor> buffers,
           const api::StageTrial& trial) {
  const std::vector<at::Tensor> placed = on_device(buffers, model);
  for (size_t i = 0; i < buffers.size(); ++i) {
    // One that an earlier stage has too is in the training precision by now.
    if (!model.buffers.insert(stage.buffers[i].tensor.unsafeGetTensorImpl()).second) continue;
    model.constants.add(bytes_of(buffers[i]));
    stage.buffers[i].tensor.set_data(placed[i]);
  }
  std::vector<Stage::Member> distinct;  // a tied parameter's gradient counts once
  std::vector<api::ParameterRef> refs;
  for (const Stage::Member& member : stage.parameters) {
    const auto& ref = model.refs[member.name] =
        model.sharded.at(member.tensor.unsafeGetTensorImpl());
    member.tensor.set_data(trial.output.new_empty({0}));
    const auto same = [&](const Stage::Member& it) { return it.tensor.is_same(member.tensor); };
    if (std::ranges::any_of(distinct, same)) continue;
    distinct.push_back(member);
    refs.push_back(ref);
  }
  stage.parameters = distinct;
  model.stages.emplace_back(model.layout, std::move(stage), refs, model.example, trial);
  model.example = trial.output;
}

}  // namespace

ModelBuilder::ModelBuilder(World& world, const at::Tensor& example, const TrainingOptions& options)
    : spec_(new ModelSpec{world, options}) {
  std::string settings;
  world.together([&] {
    if (!example.defined() || example.dim() == 0 || example.numel() == 0) {
      throw InputError("the example is empty; expected a few rows of input");
    }
    settings = sluice::str(validate(options), "\nexample ", example.scalar_type(), example.sizes());
  });
  world.require_same(settings, "the TrainingOptions or the example");

  ModelSpec& model = *spec_;
  model.device = world.open_device(options.device, options.gpu);
  world.together([&] {
    model.layout = {
        .precision = options.optimizer.precision_for(options.precision, model.device->kind()),
        .sequence_length = 1};
  });
  model.example = on_device({&example, 1}, model)[0];
}

ModelBuilder::ModelBuilder(ModelBuilder&& other) noexcept = default;
ModelBuilder::~ModelBuilder() = default;

ModelBuilder& ModelBuilder::add(Stage stage) {
  if (!spec_) throw InputError("this builder has become a model already");
  ModelSpec& model = *spec_;
  // LibTorch lists an optional tensor that is absent, such as a Linear's bias, as undefined.
  for (auto* members : {&stage.parameters, &stage.buffers}) {
    std::erase_if(*members, [](const Stage::Member& it) { return !it.tensor.defined(); });
  }
  model.world.together([&] { require_usable(stage, model); });
  model.world.require_same(outline(stage), "the stage");

  std::vector<at::Tensor> values;
  for (const auto& [name, tensor] : stage.parameters) {
    // Any values serve for the trial of a parameter that an earlier stage has sharded.
    const auto tied = model.sharded.find(tensor.unsafeGetTensorImpl());
    values.push_back(tied != model.sharded.end() ? at::zeros(tied->second.shape, at::kFloat)
                                                 : of_first_rank(model.world, tensor, at::kFloat));
  }
  std::vector<at::Tensor> buffers;
  buffers.reserve(stage.buffers.size());
  for (const auto& [name, tensor] : stage.buffers) {
    buffers.push_back(of_first_rank(model.world, tensor, tensor.scalar_type()));
  }

  api::StageTrial trial;
  model.world.together([&] {
    const api::ParameterSwap of_parameters(stage.parameters, on_device(values, model));
    const api::ParameterSwap of_buffers(stage.buffers, on_device(buffers, model));
    trial = api::try_stage(stage, model.example);
  });
  // All ranks must come to one plan, though a stage's memory may depend on the example's values.
  trial.held_bytes = narrow<int64_t>(std::ranges::max(model.world.all_gather(trial.held_bytes)));
  model.world.require_same(sluice::str(trial.output.sizes()),
                           "the shape of " + stage.name + "'s output");

  for (const bool frozen : {false, true}) add_unit(model, stage, values, frozen);
  adopt(model, std::move(stage), buffers, trial);
  return *this;
}

}  // namespace sluice
