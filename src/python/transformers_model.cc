// models::TransformersModel, as python/sluice/_language implements it.
#include "src/models/transformers_model.h"

#include <nlohmann/json.hpp>

#include "src/data/tokenizer_files.h"
#include "src/python/bridge.h"

namespace sluice::python {
namespace {

namespace fs = std::filesystem;
using models::TransformersModel;

// A Python object that any thread may call and let go of, with or without the interpreter's lock.
class Object {
 public:
  explicit Object(py::object object)
      : object_(new py::object(std::move(object)), [](const py::object* it) {
          const py::gil_scoped_acquire lock;
          delete it;  // NOLINT(cppcoreguidelines-owning-memory)
        }) {}

  template <class Result = void, class... Arguments>
  Result call(const char* method, const Arguments&... arguments) const {
    return in_python([&] {
      py::object result = object_->attr(method)(arguments...);
      if constexpr (std::is_same_v<Result, Object>) {
        return Object(std::move(result));
      } else if constexpr (!std::is_void_v<Result>) {
        return result.template cast<Result>();
      }
    });
  }

 private:
  std::shared_ptr<const py::object> object_;
};

std::string as_json(const TransformersModel::Tuning& tuning) {
  const checkpoint::LoraConfig& lora = tuning.lora;
  const Json adapters{{"rank", lora.rank},
                      {"alpha", lora.alpha},
                      {"dropout", lora.dropout},
                      {"targets", lora.targets},
                      {"rslora", lora.rank_stabilized},
                      {"train_also", lora.train_also},
                      {"tokens", lora.tokens.value_or(std::vector<int64_t>())}};
  return to_text({{"lora", lora.enabled ? adapters : Json()}, {"frozen", tuning.frozen}});
}

// A micro-batch's tokens, its records' lengths, and the attachments of those that have one.
using Records = std::tuple<at::Tensor, std::vector<int32_t>, std::map<int64_t, std::string_view>>;

Records records_of(const nn::MicroBatch& batch) {
  std::map<int64_t, std::string_view> attachments;
  int64_t first = 0;
  for (const data::Row& row : batch.rows) {
    for (const auto& [segment, text] : row.attachments) attachments[first + segment] = text;
    first += std::ssize(row.segment_lengths);
  }
  return {batch.tokens, batch.segments.lengths, attachments};
}

class PythonHeadCall final : public nn::HeadCall {
 public:
  PythonHeadCall(const nn::MicroBatch& batch, Object head)
      : HeadCall(batch), head_(std::move(head)) {}

  at::Tensor log_probabilities(double temperature) override {
    return head_.call<at::Tensor>("log_probabilities", batch().targets, temperature);
  }
  at::Tensor backward(const at::Tensor& weights, double temperature) override {
    return head_.call<at::Tensor>("log_probabilities", batch().targets, temperature, weights);
  }
  at::Tensor hits() const override { return head_.call<at::Tensor>("hits"); }

 private:
  Object head_;
};

class PythonAttached final : public TransformersModel::Attached {
 public:
  explicit PythonAttached(Object modules) : modules_(std::move(modules)) {}

  void examine() override { modules_.call("examine"); }

  void read_ahead(const std::vector<std::string>& attachments) override {
    modules_.call("read_ahead", attachments);
  }

  void sweep(std::span<const nn::MicroBatch> batches, Mode mode, uint64_t seed,
             const AtHead& at_head) override {
    std::vector<Records> records(batches.size());
    std::ranges::transform(batches, records.begin(), records_of);
    const std::function<void(size_t, py::object)> score = [&](size_t index, py::object head) {
      PythonHeadCall call(batches[index], Object(std::move(head)));
      at_head(call);
    };
    modules_.call("sweep", records, mode == Mode::kTraining, mode != Mode::kWithoutAdapters, seed,
                  score);
  }

  at::Tensor extend(std::span<const nn::Continuation> parts) override {
    std::vector<std::tuple<int64_t, int64_t, std::vector<int32_t>, int64_t, std::string_view>>
        pieces;
    for (const auto& [tokens, position, length, pages, slot, attachment] : parts) {
      pieces.emplace_back(slot, position, std::vector(tokens.begin(), tokens.end()), length,
                          attachment);
    }
    return modules_.call<std::optional<at::Tensor>>("extend", pieces).value_or(at::Tensor());
  }

  void save_buffers(const fs::path& folder) override { modules_.call("save_buffers", folder); }
  void load_buffers(const fs::path& folder) override { modules_.call("load_buffers", folder); }

 private:
  Object modules_;
};

class PythonWriter final : public TransformersModel::Writer {
 public:
  explicit PythonWriter(Object writer) : writer_(std::move(writer)) {}

  void add(const models::NamedTensors& unit) override { writer_.call("add", unit); }
  void finish() override { writer_.call("finish"); }

 private:
  Object writer_;
};

class PythonModel final : public TransformersModel {
 public:
  explicit PythonModel(Object model) : model_(std::move(model)) {}

  Facts facts() const override {
    const Json all = Json::parse(model_.call<std::string>("facts"));
    return {all["vocabulary"],  all["hidden"], all["max_positions"], all["layers"],
            all["projections"], all["towers"], all["router_loss"],   all["takes_images"]};
  }
  Json blocks(const Tuning& tuning) const override {
    return Json::parse(model_.call<std::string>("blocks", as_json(tuning)));
  }
  at::Tensor read(const std::string& name, int64_t seed) const override {
    return model_.call<at::Tensor>("read", name, seed);
  }
  std::unique_ptr<Attached> attach(engine::HookDriver& driver, const Tuning& tuning,
                                   std::optional<float> dropout,
                                   const std::optional<std::string>& tokenizer,
                                   const MemoryConfig& memory) const override {
    const std::optional<fs::path> tokenizer_json = data::find_tokenizer_json(tokenizer);
    const Driver handle{[&driver]() -> engine::HookDriver& { return driver; }, memory};
    return std::make_unique<PythonAttached>(
        model_.call<Object>("attach", handle, as_json(tuning), dropout, tokenizer_json));
  }
  std::unique_ptr<Writer> writer(const fs::path& folder, DType dtype,
                                 const std::optional<fs::path>& buffers) const override {
    return std::make_unique<PythonWriter>(
        model_.call<Object>("writer", folder, kernels::scalar_type(dtype), buffers));
  }

 private:
  Object model_;
};

}  // namespace

void offer_transformers_models() {
  TransformersModel::opener() = [](const formats::ModelConfig& config,
                                   const std::optional<fs::path>& weights) {
    const Object package =
        in_python([] { return Object(py::module_::import("sluice._language.model")); });
    return std::make_shared<const PythonModel>(package.call<Object>(
        "LanguageModel", to_text(config.object()), valid_utf8(config.source()), weights));
  };
}

}  // namespace sluice::python
