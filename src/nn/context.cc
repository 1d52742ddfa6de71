#include "src/nn/context.h"

#include <algorithm>
#include <numeric>

#include "sluice/core/error.h"
#include "src/formats/packed_tensor.h"

namespace sluice::nn {
namespace {

int find_or_add(plan::ModelLayout& layout, const std::string& name,
                const plan::UnitFormat& format) {
  const auto found = std::ranges::find(layout.units, name, &plan::UnitLayout::name);
  return found != layout.units.end() ? narrow<int>(found - layout.units.begin())
                                     : layout.add_unit(name, format);
}

bool packs(const Quantization& quantization, const plan::NamedTensor& tensor) {
  const formats::Packing packing = quantization.packing;
  const bool is_of_experts = tensor.shape.size() == 3;
  if (packing == formats::Packing::kMxfp4 && !(is_of_experts && tensor.transposed)) return false;
  const bool suits = formats::PackedTensor::suits(packing, tensor.shape);
  if (!suits && quantization.is_demanded) {
    throw InputError("model.quantize is ", name_of(packing), ", but ", tensor.name, " is ",
                     join(tensor.shape, " x "), ". ",
                     packing == formats::Packing::kFp8
                         ? "Its rows would need a multiple of 128 weights. Use nf4"
                         : "It would need a multiple of 128 weights. Remove the key");
  }
  return suits && !quantization.left_out.contains(tensor.name);
}

// The `usual` unit's, but packed if these can be.
plan::UnitFormat format_for(const UnitBuilder& builder, int usual,
                            const std::vector<plan::NamedTensor>& tensors) {
  const std::optional<Quantization>& quantization = builder.options.quantization;
  const auto is_packed = [&](const plan::NamedTensor& it) { return packs(*quantization, it); };
  plan::UnitFormat format = builder.layout.units[usual].format;
  if (quantization && !format.state && std::ranges::all_of(tensors, is_packed))
    format.packing = quantization->packing;
  return format;
}

}  // namespace

int UnitBuilder::adapter_unit() const {
  return find_or_add(layout, str("adapters ", layer), {options.precision, options.state});
}

int UnitBuilder::experts_unit() const {
  return find_or_add(layout, str("experts ", layer), plan::UnitFormat(layout.units[unit].format));
}

// In a model that is trained it counts as trained too, and so is saved and exported with the rest.
// Its gradient is zero, with which Adam leaves it as it is.
int UnitBuilder::buffer_unit() const {
  const auto state = layout.units[unit].frozen() ? std::nullopt : std::optional(StateFormat::kFp32);
  return find_or_add(layout, str("buffers ", layer), {DType::kFp32, state});
}

plan::ParameterId UnitBuilder::add(int to, std::vector<plan::NamedTensor> tensors,
                                   int64_t padded_rows) const {
  for (plan::NamedTensor& tensor : tensors) tensor.is_held = options.freezes(tensor.name);
  const plan::ParameterId id = layout.add_parameter(to, tensors, padded_rows);

  const auto is_copied = [&](const plan::NamedTensor& it) {
    return options.lora.trains_whole(checkpoint::module_of(it.name));
  };
  const auto named = std::ranges::find_if(tensors, is_copied);
  if (named == tensors.end()) return id;
  if (const auto other = std::ranges::find_if_not(tensors, is_copied); other != tensors.end()) {
    throw InputError("lora.train_also names ", named->name, " but not ", other->name, ", and the ",
                     "native layers hold those as one matrix. Name both, or set ",
                     "model.implementation=transformers");
  }
  if (!named->name.ends_with(".weight") && !named->name.ends_with(".bias")) {
    throw InputError("lora.train_also names the module of ", named->name, ", and can train only ",
                     "modules that have nothing but a weight and a bias. Remove the name");
  }
  for (plan::NamedTensor& tensor : tensors) tensor.name.insert(0, checkpoint::kAdapterPrefix);
  const int copies =
      find_or_add(layout, layout.units[unit].name + " copies", {options.precision, options.state});
  const plan::ParameterId copy = layout.add_parameter(copies, tensors, padded_rows);
  layout.units[id.unit].parameters[id.index].trained_copy = copy;
  return id;
}

std::vector<int> UnitBuilder::units() const {
  std::vector<int> all(layout.units.size() - unit);
  std::iota(all.begin(), all.end(), unit);
  return all;
}

plan::ParameterId UnitBuilder::add_matrix(int usual,
                                          const std::vector<plan::NamedTensor>& tensors) const {
  const plan::UnitFormat format = format_for(*this, usual, tensors);
  return add(format.packing ? find_or_add(layout, str("packed ", layer), format) : usual, tensors);
}

plan::ParameterId UnitBuilder::add_experts_matrix(const plan::NamedTensor& tensor) const {
  if (layout.expert_parallel == 1) return add_matrix(experts_unit(), {tensor});
  const int own = layout.add_unit(tensor.name, format_for(*this, unit, {tensor}));
  layout.units[own].parts = layout.expert_parallel;
  return add(own, {tensor});
}

}  // namespace sluice::nn
