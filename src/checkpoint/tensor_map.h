// Between ranges of units and the named tensors in them.
#pragma once

#include <algorithm>
#include <functional>
#include <iterator>
#include <optional>
#include <string>
#include <vector>

#include "src/formats/safetensors.h"
#include "src/plan/layout.h"

namespace sluice::checkpoint {

// A model that has no tensor of this name ties its head to its embedding.
inline constexpr const char* kHeadName = "lm_head.weight";

// Fills `to` with a tensor's elements from `first` on.
using TensorReader = std::function<void(const std::string& name, int64_t first, Buffer to)>;

class TensorMap {
 public:
  static TensorMap of_trained(const plan::ModelLayout& model) { return {model, /*frozen=*/false}; }
  // What model.path holds: under LoRA the frozen units, and else all.
  static TensorMap of_base(const plan::ModelLayout& model) {
    return {model, std::ranges::any_of(model.units, &plan::UnitLayout::frozen)};
  }

  // These tensors and the others of the same model.
  TensorMap with(const TensorMap& others) const {
    TensorMap both = *this;
    for (size_t unit = 0; unit < by_unit_.size(); ++unit) {
      std::ranges::copy(others.by_unit_.at(unit), std::back_inserter(both.by_unit_[unit]));
    }
    return both;
  }

  template <class Visit>
  void for_each(Visit visit) const {
    for (const std::vector<plan::NamedTensor>& unit : by_unit_) std::ranges::for_each(unit, visit);
  }

  // `range` holds the unit's elements from `first` on. Calls `visit(tensor, first element in it,
  // part of range)` for each tensor that it meets.
  template <class Visit>
  void for_each_in(int unit, int64_t first, Buffer range, Visit visit) const {
    for (const plan::NamedTensor& tensor : by_unit_.at(unit)) {
      tensor.visit_part_in(first, range,
                           [&](int64_t start, Buffer part) { visit(tensor, start, part); });
    }
  }

  // Calls `visit(tensor, packing)` for those of packed units.
  template <class Visit>
  void for_each_packed(Visit visit) const {
    for (size_t unit = 0; unit < by_unit_.size(); ++unit) {
      if (!packings_[unit]) continue;
      for (const plan::NamedTensor& tensor : by_unit_[unit]) visit(tensor, *packings_[unit]);
    }
  }
  // As for_each_in(), where `range` holds whole blocks of a packed unit, and `first` counts blocks.
  template <class Visit>
  void for_each_in_blocks(int unit, int64_t first, Buffer range, Visit visit) const {
    const int64_t size = formats::block_bytes(packing(unit).value());
    for (const plan::NamedTensor& tensor : by_unit_[unit]) {
      const plan::NamedTensor bytes{.shape = {tensor.elements() / formats::kBlockValues, size},
                                    .offset = tensor.offset / formats::kBlockValues * size};
      bytes.visit_part_in(first * size, range,
                          [&](int64_t start, Buffer part) { visit(tensor, start / size, part); });
    }
  }
  std::optional<formats::Packing> packing(int unit) const { return packings_.at(unit); }

  const plan::NamedTensor& front() const { return by_unit_.at(0).at(0); }

  // Null if there is none.
  const plan::NamedTensor* find(const std::string& name) const {
    for (const std::vector<plan::NamedTensor>& unit : by_unit_) {
      const auto found = std::ranges::find(unit, name, &plan::NamedTensor::name);
      if (found != unit.end()) return &*found;
    }
    return nullptr;
  }

  std::vector<formats::TensorSpec> specs(DType dtype) const {
    std::vector<formats::TensorSpec> all;
    for_each([&](const plan::NamedTensor& it) {
      all.push_back({it.name, it.is_buffer ? DType::kFp32 : dtype, it.shape});
    });
    return all;
  }

 private:
  TensorMap(const plan::ModelLayout& model, bool frozen) {
    for (const plan::UnitLayout& unit : model.units) {
      by_unit_.push_back(unit.frozen() == frozen ? unit.tensors()
                                                 : std::vector<plan::NamedTensor>());
      packings_.push_back(unit.format.packing);
    }
  }

  std::vector<std::vector<plan::NamedTensor>> by_unit_;
  std::vector<std::optional<formats::Packing>> packings_;  // likewise
};

}  // namespace sluice::checkpoint
