#include "src/checkpoint/initial_state.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <future>
#include <map>
#include <set>
#include <string>
#include <thread>
#include <utility>

#include "sluice/core/log.h"
#include "src/checkpoint/weight_digest.h"
#include "src/formats/weight_files.h"

namespace sluice::checkpoint {
namespace {

namespace fs = std::filesystem;

// `stored` is null if `folder` has no such tensor.
void require_shape(const plan::NamedTensor& tensor, const std::vector<int64_t>* stored,
                   const fs::path& folder) {
  if (stored == nullptr) {
    throw InputError("the weights in ", folder, " lack ", tensor.name,
                     ". Check that config.json belongs to them");
  }
  if (*stored != tensor.shape) {
    throw InputError(tensor.name, " in ", folder, " has the shape [", join(*stored),
                     "], but config.json makes it [", join(tensor.shape), "]");
  }
}

// What the files call that tensor, if they have it.
std::string stored_name(const std::string& name, const formats::WeightReader& files,
                        const Wrapper& wrapper) {
  if (files.find(name) != nullptr) return name;
  if (!wrapper.renamed.empty()) return wrapper.stored_name(name);
  // A model saved without its head, as GPT-2 was, lacks the first part of each name.
  return name.substr(name.find('.') + 1);
}

void require_trainable(const plan::NamedTensor& tensor, const std::string& name,
                       const formats::WeightReader& files, const fs::path& folder) {
  const formats::StoredTensor* stored = files.find(name);
  require_shape(tensor, stored != nullptr ? &stored->shape : nullptr, folder);
  if (stored->dtype != DType::kFp32 && stored->dtype != DType::kBf16 &&
      stored->dtype != DType::kFp16) {
    throw InputError(name, " in ", folder, " is stored as ", stored->stored_type,
                     "; expected F32, BF16 or F16. Quantized weights cannot be trained");
  }
}

void warn_of_leftovers(const formats::WeightReader& files, const std::set<std::string>& used,
                       const Wrapper& wrapper, const fs::path& folder) {
  std::vector<std::string> unused;
  for (const std::string& name : files.names()) {
    // Old versions of transformers saved masks and RoPE tables, which are not weights.
    const bool constant = name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") ||
                          name.ends_with(".inv_freq");
    if (!used.contains(name) && !constant && !wrapper.name_in_other_parts(name))
      unused.push_back(name);
  }
  if (!unused.empty()) {
    log::warning(unused.size(), " tensor(s) in ", folder, " are not part of the model that ",
                 "config.json describes, and are left out. The first is ", unused[0]);
  }
}

// Some tied models store the head too. Its start is enough to tell a copy from a head of its own.
bool head_differs(const formats::WeightReader& files, const std::string& head,
                  const std::string& embedding) {
  if (files.find(head) == nullptr || files.find(embedding) == nullptr) return false;
  const int64_t count = std::min(
      {files.find(head)->elements(), files.find(embedding)->elements(), int64_t{1} << 18U});
  const auto start_of = [&](const std::string& name) {
    std::vector<float> values(count);
    files.read(name, 0, {values.data(), count, DType::kFp32});
    return values;
  };
  return start_of(head) != start_of(embedding);
}

}  // namespace

bool has_own_head(const fs::path& folder, const std::string& embedding, const Wrapper& wrapper) {
  const formats::WeightReader files(folder);
  return head_differs(files, stored_name(kHeadName, files, wrapper),
                      stored_name(embedding, files, wrapper));
}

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

InitialState InitialState::from_folder(const TensorMap& tensors, const fs::path& folder,
                                       const Wrapper& wrapper) {
  const auto files = std::make_shared<const formats::WeightReader>(folder);
  std::map<std::string, std::string> names;
  std::set<std::string> used;
  tensors.for_each([&](const plan::NamedTensor& tensor) {
    const std::string& name = names[tensor.name] = stored_name(tensor.name, *files, wrapper);
    require_trainable(tensor, name, *files, folder);
    used.insert(name);
  });
  const std::string head = stored_name(kHeadName, *files, wrapper);
  if (used.insert(head).second && head_differs(*files, head, names[tensors.front().name])) {
    throw InputError("config.json ties the head to the embedding, but in ", folder,
                     " they differ. Set tie_word_embeddings to false there");
  }
  warn_of_leftovers(*files, used, wrapper, folder);
  return {tensors,
          [files, names](const plan::NamedTensor& tensor, optim::StatePart /*part*/, int64_t first,
                         Buffer to) { files->read(names.at(tensor.name), first, to); }};
}

InitialState InitialState::from_checkpoint(const TensorMap& tensors,
                                           const std::shared_ptr<const Checkpoint>& checkpoint) {
  const auto& saved = checkpoint->manifest().parameters;
  size_t count = 0;
  tensors.for_each([&](const plan::NamedTensor& tensor) {
    const auto found = saved.find(tensor.name);
    require_shape(tensor, found != saved.end() ? &found->second.shape : nullptr,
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

InitialState InitialState::merged_with(Adapter adapter) const {
  return {tensors_,
          [base = source_, adapter = std::move(adapter)](
              const plan::NamedTensor& tensor, optim::StatePart part, int64_t first, Buffer to) {
            base(tensor, part, first, to);
            adapter.merge_into(tensor, first, to);
          }};
}

InitialState InitialState::new_adapters(const TensorMap& adapters, RandomKey key,
                                        std::vector<int64_t> tokens) const {
  return {adapters,
          [base = masters(), draw = random(adapters, key).source_, tokens = std::move(tokens)](
              const plan::NamedTensor& tensor, optim::StatePart part, int64_t first, Buffer to) {
            if (!tensor.name.ends_with(kAdapterTokenRows)) return draw(tensor, part, first, to);
            const int64_t width = tensor.shape[1];
            for (int64_t at = first, end = first + to.elements; at < end;) {
              const int64_t count = std::min(width - (at % width), end - at);
              base(adapted_tensor(tensor.name), (tokens[at / width] * width) + (at % width),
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
          }};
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
      const Buffer values{memory.data(), std::min(kMiB, tensor->elements() - first), DType::kFp32};
      source_(*tensor, optim::StatePart::kMaster, first, values);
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

void InitialState::read(int unit, optim::StatePart part, int64_t first, Buffer to) const {
  std::fill_n(to.as<float>(), to.elements, 0.0F);
  tensors_.for_each_in(unit, first, to,
                       [&](const plan::NamedTensor& tensor, int64_t start, Buffer piece) {
                         source_(tensor, part, start, piece);
                       });
}

}  // namespace sluice::checkpoint
