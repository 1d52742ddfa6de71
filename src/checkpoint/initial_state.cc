#include "src/checkpoint/initial_state.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <future>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <utility>

#include "src/checkpoint/model_reader.h"
#include "src/checkpoint/weight_digest.h"

namespace sluice::checkpoint {
namespace {

// A tensor with any number of rows after its own, each the mean of those.
class Growth {
 public:
  Growth(plan::NamedTensor tensor, TensorReader read)
      : tensor_(std::move(tensor)), read_(std::move(read)) {}

  void read(int64_t first, Buffer to) {
    const int64_t old = std::clamp<int64_t>(tensor_.elements() - first, 0, to.elements);
    if (old > 0) read_(tensor_.name, first, to.slice(0, old));
    if (old < to.elements) std::call_once(once_, &Growth::find_mean, this);
    for (int64_t i = old; i < to.elements; ++i)
      to.as<float>()[i] = static_cast<float>(mean_[(first + i) % mean_.size()]);
  }

 private:
  void find_mean() {
    mean_.assign(tensor_.elements() / tensor_.shape[0], 0);
    std::vector<float> piece(kMiB);
    for (int64_t first = 0; first < tensor_.elements(); first += kMiB) {
      const int64_t count = std::min(kMiB, tensor_.elements() - first);
      read_(tensor_.name, first, {piece.data(), count, DType::kFp32});
      for (int64_t i = 0; i < count; ++i) mean_[(first + i) % mean_.size()] += piece[i];
    }
    for (double& sum : mean_) sum /= static_cast<double>(tensor_.shape[0]);
  }

  plan::NamedTensor tensor_;
  TensorReader read_;
  std::once_flag once_;
  std::vector<double> mean_;
};

}  // namespace

InitialState InitialState::random(const TensorMap& tensors, RandomKey key,
                                  DrawNormals draw_normals) {
  if (!draw_normals) {
    draw_normals = [](RandomKey own, int64_t first, std::span<float> to) {
      for (float& value : to) value = own.normal(first++);
    };
  }
  return {tensors, [key, draw_normals = std::move(draw_normals)](const plan::NamedTensor& tensor,
                                                                 optim::StatePart /*part*/,
                                                                 int64_t first, Buffer to) {
            const std::span values(to.as<float>(), to.elements);
            const auto [mean, deviation] = tensor.initializer;
            if (deviation == 0) {
              std::ranges::fill(values, mean);
              return;
            }
            draw_normals(key.with(tensor.name), first, values);
            for (float& value : values) value = mean + (deviation * value);
          }};
}

InitialState InitialState::from_folder(const TensorMap& tensors,
                                       const std::filesystem::path& folder,
                                       const FileLayout& file_layout) {
  const auto files = std::make_shared<const ModelReader>(tensors, folder, file_layout);
  PackedTensors packed;
  for (const auto& [name, tensor] : files->packed()) packed[name] = {files, &tensor};
  return {tensors,
          [files](const plan::NamedTensor& tensor, optim::StatePart /*part*/, int64_t first,
                  Buffer to) { files->read(tensor.name, first, to); },
          packed};
}

InitialState InitialState::from_checkpoint(const TensorMap& tensors,
                                           const std::shared_ptr<const Checkpoint>& checkpoint) {
  const auto& saved = checkpoint->manifest().parameters;
  size_t count = 0;
  tensors.for_each([&](const plan::NamedTensor& tensor) {
    const auto found = saved.find(tensor.name);
    require_shape(tensor.name, tensor.shape, found != saved.end() ? &found->second.shape : nullptr,
                  checkpoint->folder());
    ++count;
  });
  if (count < saved.size()) {
    throw InputError(str(checkpoint->folder()), " has ", saved.size(),
                     " tensors, but the model has ", count,
                     ". Check that config.json belongs to it");
  }
  return {tensors,
          [checkpoint](const plan::NamedTensor& tensor, optim::StatePart part, int64_t first,
                       Buffer to) { checkpoint->read(tensor.name, part, first, to); }};
}

InitialState InitialState::from_reader(const TensorMap& tensors, TensorReader read) {
  return {tensors,
          [read = std::move(read)](const plan::NamedTensor& tensor, optim::StatePart /*part*/,
                                   int64_t first, Buffer to) { read(tensor.name, first, to); }};
}

InitialState InitialState::merged_with(Adapter adapter) const {
  PackedTensors unchanged = packed_;
  std::erase_if(unchanged, [&](const auto& it) { return adapter.changes(it.first); });
  return {tensors_,
          [base = source_, adapter = std::move(adapter)](
              const plan::NamedTensor& tensor, optim::StatePart part, int64_t first, Buffer to) {
            base(tensor, part, first, to);
            adapter.merge_into(tensor, first, to);
          },
          unchanged};
}

InitialState InitialState::quantized() const {
  const auto exact = std::make_shared<const Source>(source_);
  PackedTensors rounded;
  tensors_.for_each_packed([&](const plan::NamedTensor& tensor, formats::Packing packing) {
    if (packing_of(tensor.name) == packing) return;
    rounded[tensor.name] = std::make_shared<formats::PackedTensor>(formats::PackedTensor::rounding(
        packing, tensor.shape, [exact, tensor](int64_t first, Buffer to) {
          (*exact)(tensor, optim::StatePart::kMaster, first, to);
        }));
  });
  PackedTensors all = rounded;
  all.insert(packed_.begin(), packed_.end());
  return {tensors_,
          [exact, rounded, expander = std::make_shared<formats::Expander>()](
              const plan::NamedTensor& tensor, optim::StatePart part, int64_t first, Buffer to) {
            const auto found = rounded.find(tensor.name);
            if (found == rounded.end()) return (*exact)(tensor, part, first, to);
            expander->read(*found->second, first, to);
          },
          all};
}

std::optional<formats::Packing> InitialState::packing_of(const std::string& name) const {
  const auto found = packed_.find(name);
  return found != packed_.end() ? std::optional(found->second->packing) : std::nullopt;
}

InitialState InitialState::grown_to(const TensorMap& larger) const {
  std::map<std::string, plan::NamedTensor> own;
  tensors_.for_each([&](const plan::NamedTensor& tensor) { own[tensor.name] = tensor; });
  std::map<std::string, std::shared_ptr<Growth>> grown;
  larger.for_each([&](const plan::NamedTensor& tensor) {
    const plan::NamedTensor& was = own.at(tensor.name);
    if (tensor.shape == was.shape) return;
    if (tensor.shape[0] < was.shape[0]) {
      throw InputError("model.config gives ", tensor.name, " ", tensor.shape[0], " rows, but its ",
                       "weights have ", was.shape[0], ". A vocabulary can only grow");
    }
    grown[tensor.name] = std::make_shared<Growth>(was, masters());
  });
  return {larger,
          [grown, others = source_](const plan::NamedTensor& tensor, optim::StatePart part,
                                    int64_t first, Buffer to) {
            const auto found = grown.find(tensor.name);
            found != grown.end() ? found->second->read(first, to) : others(tensor, part, first, to);
          },
          packed_};
}

InitialState InitialState::new_adapters(const TensorMap& adapters, RandomKey key,
                                        std::vector<int64_t> tokens, SavedAdapter saved) const {
  return {adapters,
          [base = masters(), draw = random(adapters, key).source_, tokens = std::move(tokens),
           saved = std::move(saved)](const plan::NamedTensor& tensor, optim::StatePart part,
                                     int64_t first, Buffer to) {
            const std::string& name = tensor.name;
            if (name.ends_with(kAdapterDown) || name.ends_with(kAdapterUp)) {
              return saved.shapes.contains(name) ? saved.read(name, first, to)
                                                 : draw(tensor, part, first, to);
            }
            if (!name.ends_with(kAdapterTokenRows)) return base(adapted_tensor(name), first, to);
            const int64_t width = tensor.shape[1];
            for (int64_t at = first, end = first + to.elements; at < end;) {
              const int64_t count = std::min(width - (at % width), end - at);
              base(adapted_tensor(name), (tokens[at / width] * width) + (at % width),
                   to.slice(at - first, count));
              at += count;
            }
          }};
}

InitialState InitialState::beside(const InitialState& other) const {
  return {tensors_.with(other.tensors_),
          [own = *this, others = other.source_](const plan::NamedTensor& tensor,
                                                optim::StatePart part, int64_t first, Buffer to) {
            (own.tensors_.find(tensor.name) != nullptr ? own.source_ : others)(tensor, part, first,
                                                                               to);
          },
          packed_};
}

TensorReader InitialState::masters() const {
  return [state = *this](const std::string& name, int64_t first, Buffer to) {
    state.source_(*state.tensors_.find(name), optim::StatePart::kMaster, first, to);
  };
}

std::string InitialState::checksum(std::string preface) const {
  std::map<std::string, std::array<float, 256>> starts;
  tensors_.for_each([&](const plan::NamedTensor& tensor) {
    auto& start = starts[tensor.name];
    source_(tensor, optim::StatePart::kMaster, 0,
            {start.data(), std::min(tensor.elements(), std::ssize(start)), DType::kFp32});
  });
  Checksum sum;
  sum.add({preface.data(), std::ssize(preface)});
  for (auto& [name, start] : starts) sum.add({start.data(), std::ssize(start), DType::kFp32});
  return Checksum::to_hex(sum.value());
}

uint64_t InitialState::digest(int share, int shares, const Progress& progress) const {
  std::vector<std::pair<const plan::NamedTensor*, int64_t>> pieces;
  tensors_.for_each([&](const plan::NamedTensor& tensor) {
    for (int64_t first = 0; first < tensor.elements(); first += kMiB) {
      pieces.emplace_back(&tensor, first);
    }
  });
  WeightDigest digest;
  std::atomic<int64_t> next = share;
  const auto work = [&] {
    std::vector<float> memory(kMiB);
    for (int64_t at = next.fetch_add(shares); at < std::ssize(pieces);
         at = next.fetch_add(shares)) {
      const auto [tensor, first] = pieces[at];
      Buffer values{memory.data(), std::min(kMiB, tensor->elements() - first), DType::kFp32};
      if (const std::optional<formats::Packing> packing = packing_of(tensor->name)) {
        const Buffer blocks =
            values.view(DType::kByte, formats::packed_bytes(*packing, values.elements));
        packed_.at(tensor->name)->read_blocks(first / formats::kBlockValues, blocks);
        values.elements = blocks.bytes() / size_of(DType::kFp32);
      } else {
        source_(*tensor, optim::StatePart::kMaster, first, values);
      }
      digest.add(*tensor, first, values);
      if (progress) progress();
    }
  };
  constexpr unsigned kMaxThreads = 8;  // enough to keep a disk busy
  std::vector<std::future<void>> threads(
      std::clamp(std::thread::hardware_concurrency(), 1U, kMaxThreads));
  for (std::future<void>& thread : threads) thread = std::async(std::launch::async, work);
  for (std::future<void>& thread : threads) thread.get();
  return digest.value();
}

void InitialState::read_packed(int unit, int64_t first, Buffer to) const {
  const int64_t size = formats::block_bytes(tensors_.packing(unit).value());
  std::vector<std::byte> blocks(round_up((first % size) + to.elements, size));
  tensors_.for_each_in_blocks(unit, first / size, {blocks.data(), std::ssize(blocks)},
                              [&](const plan::NamedTensor& tensor, int64_t start, Buffer piece) {
                                packed_.at(tensor.name)->read_blocks(start, piece);
                              });
  std::copy_n(blocks.begin() + (first % size), to.elements, to.as<std::byte>());
}

void InitialState::read(int unit, optim::StatePart part, int64_t first, Buffer to) const {
  if (tensors_.packing(unit)) return read_packed(unit, first, to);
  std::fill_n(to.as<float>(), to.elements, 0.0F);
  tensors_.for_each_in(unit, first, to,
                       [&](const plan::NamedTensor& tensor, int64_t start, Buffer piece) {
                         source_(tensor, part, start, piece);
                       });
}

}  // namespace sluice::checkpoint
