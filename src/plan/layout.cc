#include "src/plan/layout.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>

#include "sluice/core/error.h"
#include "sluice/core/numeric.h"
#include "src/optim/state.h"

namespace sluice::plan {
namespace {

static_assert(kAlignment % optim::kGroupElements == 0,
              "a group must lie within a parameter and a shard");

static_assert(kAlignment % formats::kBlockValues == 0, "so must a packed block");

int64_t product(const std::vector<int64_t>& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

int64_t count_without_padding(const UnitLayout& unit) {
  int64_t count = 0;
  for (const NamedTensor& tensor : unit.tensors())
    count += tensor.is_buffer ? 0 : tensor.elements();
  return count;
}

void assign_offsets(UnitLayout& unit) {
  unit.elements = 0;
  for (const bool decays : {true, false}) {
    for (Parameter& parameter : unit.parameters) {
      if (parameter.decays() != decays) continue;
      parameter.offset = unit.elements;
      int64_t next = parameter.offset;
      for (NamedTensor& tensor : parameter.tensors) {
        tensor.offset = std::exchange(next, next + tensor.elements());
      }
      unit.elements += round_up(parameter.elements(), kAlignment);
    }
    if (decays) unit.decayed = unit.elements;
  }
}

}  // namespace

int64_t NamedTensor::elements() const { return product(shape); }

int64_t Parameter::elements() const { return product(shape); }

int64_t UnitLayout::shard_elements(int shards) const {
  return round_up(ceil_div(elements, shards), kAlignment);
}

std::vector<NamedTensor> UnitLayout::tensors() const {
  std::vector<NamedTensor> all;
  for (const Parameter& parameter : parameters) {
    all.insert(all.end(), parameter.tensors.begin(), parameter.tensors.end());
  }
  std::ranges::sort(all, {}, &NamedTensor::offset);
  return all;
}

std::string UnitLayout::name_at(std::optional<int64_t> element) const {
  for (const NamedTensor& tensor : tensors()) {
    if (element && *element < tensor.offset + tensor.elements()) return tensor.name;
  }
  return name;
}

Cost& Cost::operator+=(const Cost& other) {
  flops += other.flops;
  attention_flops += other.attention_flops;
  bytes += other.bytes;
  frozen_flops += other.frozen_flops;
  fp8_flops += other.fp8_flops;
  return *this;
}

const char* ModelLayout::precision_name() const {
  return fp8 ? "fp8" : enum_names(precision).at(static_cast<size_t>(precision));
}

int ModelLayout::add_unit(std::string name, UnitFormat format) {
  units.push_back({std::move(name), format});
  return narrow<int>(units.size() - 1);
}

ParameterId ModelLayout::add_parameter(int unit, std::vector<NamedTensor> tensors,
                                       int64_t padded_rows) {
  std::vector<int64_t> shape = tensors.at(0).shape;
  for (size_t i = 1; i < tensors.size(); ++i) shape[0] += tensors[i].shape.at(0);
  if (padded_rows > 0) shape[0] = std::max(shape[0], padded_rows);

  UnitLayout& layout = units.at(unit);
  layout.parameters.push_back({std::move(shape), std::move(tensors)});
  assign_offsets(layout);
  return {unit, narrow<int>(layout.parameters.size() - 1)};
}

std::vector<int> ModelLayout::trained_units() const {
  std::vector<int> trained;
  for (int unit = 0; unit < std::ssize(units); ++unit) {
    if (!units[unit].frozen()) trained.push_back(unit);
  }
  return trained;
}

std::optional<formats::Packing> ModelLayout::packing() const {
  for (const UnitLayout& unit : units) {
    if (unit.format.packing) return unit.format.packing;
  }
  return std::nullopt;
}

int64_t ModelLayout::count_parameters() const {
  int64_t count = 0;
  for (const UnitLayout& unit : units) count += count_without_padding(unit);
  return count;
}

int64_t ModelLayout::count_trained_parameters() const {
  int64_t count = 0;
  for (const int unit : trained_units()) {
    for (const NamedTensor& tensor : units[unit].tensors())
      count += tensor.is_buffer || tensor.is_held ? 0 : tensor.elements();
  }
  return count;
}

double mean_reach(double segment_length, int64_t window) {
  const double reach =
      window > 0 ? std::min(segment_length, static_cast<double>(window)) : segment_length;
  return reach * (1 - (reach / (2 * segment_length)));
}

FlopCounter::FlopCounter(const ModelLayout& model) {
  for (const BlockLayout& block : model.blocks) {
    const Cost& cost = block.forward;
    (&block == &model.blocks.back() ? head_ : per_token_) += cost.flops + cost.backward_flops();
    per_pair_[block.window] += 3 * cost.attention_flops /
                               mean_reach(static_cast<double>(model.sequence_length), block.window);
  }
}

double FlopCounter::below_head(std::span<const int32_t> segment_lengths) const {
  double flops = 0;
  for (const double length : segment_lengths) {
    flops += length * per_token_;
    for (const auto& [window, each] : per_pair_)
      flops += length * mean_reach(length, window) * each;
  }
  return flops;
}

}  // namespace sluice::plan
