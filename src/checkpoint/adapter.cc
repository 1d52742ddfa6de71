#include "src/checkpoint/adapter.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <span>
#include <utility>

#include "src/formats/weight_files.h"

namespace sluice::checkpoint {
namespace {

namespace fs = std::filesystem;

// Columns that are summed side by side, in registers.
constexpr int64_t kTile = 16;

std::string without(std::string name, std::string_view part) {
  const size_t at = name.find(part);
  return at == std::string::npos ? name : name.erase(at, part.size());
}

std::vector<int64_t> tokens_of(const AdapterConfig& config, const std::string& tensor) {
  for (const auto& [module, ids] : config.tokens) {
    if (module.empty() ? tensor != kHeadName : tensor.ends_with(module + ".weight")) return ids;
  }
  return {};
}

std::vector<float> transpose(const std::vector<float>& matrix, int64_t rows) {
  const int64_t columns = std::ssize(matrix) / rows;
  std::vector<float> result(matrix.size());
  for (int64_t i = 0; i < std::ssize(matrix); ++i) {
    result[(i % columns * rows) + (i / columns)] = matrix[i];
  }
  return result;
}

// row += scale * (factors times `right`), whose rows are `stride` apart. Whole tiles of `right`
// are read. A GEMM would not do: its order of summation may depend on the size of the piece.
void add_row_product(std::span<float> row, float scale, std::span<const float> factors,
                     const float* right, int64_t stride) {
  for (int64_t column = 0; column < std::ssize(row); column += kTile) {
    std::array<float, kTile> sums{};
    const float* tile = right + column;
    for (const float factor : factors) {
      for (int64_t i = 0; i < kTile; ++i) sums[i] += factor * tile[i];
      tile += stride;
    }
    const int64_t count = std::min(kTile, std::ssize(row) - column);
    for (int64_t i = 0; i < count; ++i) row[column + i] += scale * sums[i];
  }
}

// That is only a copy of the embedding.
std::map<std::string, std::vector<int64_t>> without_tied_head(
    std::map<std::string, std::vector<int64_t>> shapes, const TensorMap& base,
    const AdapterConfig& config) {
  if (config.ties_head && base.find(kHeadName) == nullptr)
    shapes.erase(str(kAdapterPrefix, kHeadName));
  return shapes;
}

// PEFT keeps the rows of single tokens tied, and a whole embedding if it is asked to.
bool breaks_tie(const TensorMap& base, const AdapterConfig& config, const std::string& saved) {
  if (base.find(kHeadName) != nullptr) return false;
  const std::string subject = adapted_tensor(saved);
  if (config.ties_head && saved == str(kAdapterPrefix, base.front().name)) return false;
  return subject == kHeadName ||
         (subject == base.front().name && !saved.ends_with(kAdapterTokenRows));
}

// [outputs, inputs], of the tensor or of each expert in it.
std::vector<int64_t> matrix_shape(const plan::NamedTensor& tensor) {
  std::vector<int64_t> shape(tensor.shape.end() - 2, tensor.shape.end());
  if (tensor.transposed) std::ranges::reverse(shape);
  return shape;
}

}  // namespace

std::string adapted_tensor(const std::string& saved) {
  std::string name = without(without(saved, kAdapterPrefix), kInnerWrapper);
  for (const std::string_view ending : {kAdapterDown, kAdapterUp, kAdapterTokenRows}) {
    if (name.ends_with(ending)) return without(name, ending) + ".weight";
  }
  return name;
}

SavedAdapter SavedAdapter::in_folder(const fs::path& folder, const FileLayout& file_layout) {
  if (!fs::exists(folder / formats::kAdapterWeightsFile)) {
    throw InputError("the adapter ", folder, " has no ", formats::kAdapterWeightsFile,
                     ". Sluice never ",
                     "opens adapter_model.bin, a pickle. If you trust that, load it with PEFT and ",
                     "save it again");
  }
  const auto file =
      std::make_shared<const formats::SafetensorsReader>(folder / formats::kAdapterWeightsFile);
  SavedAdapter saved{.folder = folder, .config = AdapterConfig::read(folder)};
  std::map<std::string, std::string> stored_names;
  for (const auto& [stored, tensor] : file->tensors()) {
    if (stored.ends_with(kAdapterAliasEnding)) continue;
    if (file_layout.name_in_other_parts(without(stored, kAdapterPrefix))) {
      throw InputError("the adapter ", folder, " also changes the model outside its text, as in ",
                       stored,
                       ", which Sluice passes on as it is. Merge it with PEFT's "
                       "merge_and_unload(), and give the saved model");
    }
    // Under transformers 4, the modules had the names that the files still have.
    const std::string name =
        str(kAdapterPrefix, file_layout.module_name(without(stored, kAdapterPrefix)));
    saved.shapes[name] = tensor.shape;
    stored_names[name] = stored;
  }
  saved.read = [file, stored_names](const std::string& name, int64_t first, Buffer to) {
    file->read(stored_names.at(name), first, to);
  };
  return saved;
}

SavedAdapter SavedAdapter::in_checkpoint(const std::shared_ptr<const Checkpoint>& checkpoint) {
  SavedAdapter saved{.folder = checkpoint->folder(),
                     .config = AdapterConfig::read(checkpoint->folder())};
  for (const auto& [name, tensor] : checkpoint->manifest().parameters)
    saved.shapes[name] = tensor.shape;
  saved.read = [checkpoint](const std::string& name, int64_t first, Buffer to) {
    checkpoint->read(name, optim::StatePart::kMaster, first, to);
  };
  return saved;
}

Adapter::Adapter(const TensorMap& base, const SavedAdapter& adapter)
    : config_(adapter.config), read_(adapter.read) {
  const auto require = [&](bool holds, const std::string& name, const std::string& finding) {
    if (holds) return;
    throw InputError("the adapter ", adapter.folder, " does not fit its base ",
                     to_text(config_.base), ": ", name, " ", finding,
                     ". Check base_model_name_or_path in its ", AdapterConfig::kFileName,
                     ", or merge it with PEFT");
  };
  require(!adapter.shapes.empty(), formats::kAdapterWeightsFile, "is empty");
  for (const auto& [name, shape] : without_tied_head(adapter.shapes, base, config_)) {
    const std::string subject = subject_of(base, name);
    require(!breaks_tie(base, config_, name), name,
            "would part the head from the embedding, which the base ties");
    const plan::NamedTensor* tensor = base.find(subject);
    require(tensor != nullptr, name, "belongs to none of its tensors");
    Change& change = changes_[subject];
    std::vector<int64_t> expected = tensor->shape;
    if (const bool down = name.ends_with(kAdapterDown); down || name.ends_with(kAdapterUp)) {
      require(expected.size() >= 2 && shape.size() == 2, name, "is not a matrix beside a matrix");
      const size_t axis = down ? 0 : 1;
      const int64_t experts = expected.size() > 2 ? expected[0] : 1;
      if (change.rank == 0) {
        change.rank = std::clamp<int64_t>(shape[axis] / experts, 1, LoraConfig::kMaxRank);
      }
      expected = matrix_shape(*tensor);
      expected[axis] = change.rank * experts;
      change.alpha = config_.alpha_of(without(subject, ".weight"));
      (down ? change.down : change.up) = name;
    } else if (name.ends_with(kAdapterTokenRows)) {
      change.token_rows = name;
      change.tokens = tokens_of(config_, subject);
      const auto is_a_row = [&](int64_t id) { return id >= 0 && id < expected[0]; };
      require(expected.size() == 2 && std::ranges::all_of(change.tokens, is_a_row), name,
              "is for tokens that it does not have");
      expected[0] = std::ssize(change.tokens);
    } else {
      change.replacement = name;
    }
    require(shape == expected, name,
            str("has the shape [", join(shape), "], not [", join(expected), "]"));
  }
  for (const auto& [subject, change] : changes_) {
    require(change.down.empty() == change.up.empty(), change.down + change.up, "has no partner");
  }
}

std::string Adapter::subject_of(const TensorMap& base, const std::string& saved) const {
  std::string plain = adapted_tensor(saved);
  const std::string block = without(plain, ".experts.weight");
  const std::string up = str(block, kExpertsUp);
  const std::string down = str(block, kExpertsDown);
  if (base.find(up) == nullptr) return plain;
  const bool has_down = std::ranges::any_of(
      config_.lora.targets, [&](const std::string& target) { return is_named_by(down, target); });
  return has_down && saved.find(kInnerWrapper) == std::string::npos ? down : up;
}

void Adapter::merge_into(const plan::NamedTensor& tensor, int64_t first, Buffer values) const {
  const auto found = changes_.find(tensor.name);
  if (found == changes_.end()) return;
  const Change& change = found->second;
  if (!change.replacement.empty()) read_(change.replacement, first, values);
  if (!change.tokens.empty()) replace_token_rows(change, tensor.shape[1], first, values);
  if (change.rank == 0) return;
  const int64_t size = tensor.shape.end()[-2] * tensor.shape.back();
  for (int64_t at = first, end = first + values.elements; at < end; at = round_up(at + 1, size)) {
    add_product(tensor, change, at / size, at % size,
                values.slice(at - first, std::min(size - (at % size), end - at)));
  }
}

// The change is left [rows, rank] times right [rank, columns]. Only some rows are needed.
void Adapter::add_product(const plan::NamedTensor& tensor, const Change& change, int64_t expert,
                          int64_t first, Buffer values) const {
  const int64_t rank = change.rank;
  const int64_t rows = tensor.shape.end()[-2];
  const int64_t columns = tensor.shape.back();
  const int64_t experts = tensor.elements() / (rows * columns);
  const int64_t end = first + values.elements;
  const int64_t first_row = tensor.transposed ? 0 : first / columns;
  const auto own_down = [&](int64_t inputs) {
    return read_matrix(change.down, expert * rank * inputs, rank * inputs);
  };
  const auto in_tiles = [](std::vector<float> matrix) {
    matrix.resize(matrix.size() + kTile);
    return matrix;
  };

  std::vector<float> left;
  std::shared_ptr<const std::vector<float>> right;
  if (tensor.transposed) {
    left = transpose(own_down(rows), rank);
    right = transposed_ups_->get(change.up, [&] {
      return in_tiles(transpose(read_matrix(change.up, 0, columns * rank * experts), columns));
    });
  } else {
    const std::vector<float> of_all =
        read_matrix(change.up, first_row * rank * experts,
                    (ceil_div(end, columns) - first_row) * rank * experts);
    for (int64_t i = expert; i < std::ssize(of_all); i += experts) left.push_back(of_all[i]);
    right = std::make_shared<std::vector<float>>(in_tiles(own_down(columns)));
  }
  const float* own_right = right->data() + (tensor.transposed ? expert * columns : 0);
  const int64_t stride = tensor.transposed ? experts * columns : columns;

  const auto size = static_cast<double>(rank);
  const auto scale =
      static_cast<float>(change.alpha / (config_.lora.rank_stabilized ? std::sqrt(size) : size));
  for (int64_t at = first; at < end;) {
    const int64_t count = std::min(columns - (at % columns), end - at);
    add_row_product({values.as<float>() + (at - first), static_cast<size_t>(count)}, scale,
                    std::span(left).subspan(((at / columns) - first_row) * rank, rank),
                    own_right + (at % columns), stride);
    at += count;
  }
}

void Adapter::replace_token_rows(const Change& change, int64_t width, int64_t first,
                                 Buffer values) const {
  for (int64_t row = 0; row < std::ssize(change.tokens); ++row) {
    const plan::NamedTensor in_base{.shape = {width}, .offset = change.tokens[row] * width};
    in_base.visit_part_in(first, values, [&](int64_t column, Buffer part) {
      read_(change.token_rows, (row * width) + column, part);
    });
  }
}

std::vector<float> Adapter::read_matrix(const std::string& name, int64_t first,
                                        int64_t count) const {
  std::vector<float> values(count);
  read_(name, first, {values.data(), count, DType::kFp32});
  return values;
}

}  // namespace sluice::checkpoint
