#include "src/api/stage_call.h"

#include <map>
#include <mutex>
#include <optional>
#include <utility>

#include <ATen/Context.h>
#include <ATen/record_function.h>
#include <c10/core/GradMode.h>

#include "sluice/core/error.h"

namespace sluice::api {
namespace {

[[noreturn]] void refuse_mutable(const Stage::Member& buffer) {
  throw InputError("the buffer ", buffer.name, " changes in forward, which Sluice runs twice and ",
                   "on each rank's own rows. Put its module in eval() mode, or use one with no ",
                   "running statistics, such as GroupNorm or LayerNorm");
}

void require_rows(const Stage& stage, const at::Tensor& input, const at::Tensor& output) {
  if (output.defined() && output.is_floating_point() && output.dim() > 0 &&
      output.size(0) == input.size(0)) {
    return;
  }
  throw InputError("the stage ", stage.name, " returns ",
                   output.defined() ? sluice::str(output.toString(), output.sizes()) : "nothing",
                   " for ", input.size(0),
                   " rows; expected floating-point numbers, with the rows first");
}

// While it lives, LibTorch's generator for `device` follows from `seed`.
class SeedScope {
 public:
  SeedScope(at::Device device, uint64_t seed)
      : generator_(at::globalContext().defaultGenerator(device)) {
    const std::lock_guard lock(generator_.mutex());
    state_ = generator_.get_state();
    generator_.set_current_seed(seed);
  }
  SeedScope(const SeedScope&) = delete;
  SeedScope& operator=(const SeedScope&) = delete;
  ~SeedScope() {
    const std::lock_guard lock(generator_.mutex());
    generator_.set_state(state_);
  }

 private:
  at::Generator generator_;
  at::Tensor state_;
};

// Notes the memory behind each operator's results on this thread, without keeping it alive.
class ResultWatch {
 public:
  ResultWatch()
      : handle_(at::addThreadLocalCallback(
            at::RecordFunctionCallback(nullptr, &note).needsOutputs(true))) {}
  ResultWatch(const ResultWatch&) = delete;
  ResultWatch& operator=(const ResultWatch&) = delete;
  ~ResultWatch() {
    at::removeCallback(handle_);
    seen().clear();
  }

  // Results may be views of the stage's own tensors.
  static int64_t bytes_alive_beside(const Stage& stage) {
    for (const auto* members : {&stage.parameters, &stage.buffers}) {
      for (const Stage::Member& it : *members)
        seen().erase(it.tensor.storage().unsafeGetStorageImpl());
    }
    int64_t bytes = 0;
    for (const auto& [address, storage] : seen()) {
      if (const auto alive = storage.lock()) bytes += narrow<int64_t>(alive->nbytes());
    }
    return bytes;
  }

 private:
  using Storages = std::map<const c10::StorageImpl*, c10::weak_intrusive_ptr<c10::StorageImpl>>;

  // LibTorch takes a plain function, so the notes cannot be a member.
  static Storages& seen() {
    thread_local Storages storages;
    return storages;
  }

  static void note(const at::RecordFunction& call, at::ObserverContext* /*context*/) {
    for (const c10::IValue& result : call.outputs()) {
      if (!result.isTensor() || !result.toTensor().has_storage()) continue;
      const c10::Storage& storage = result.toTensor().storage();
      seen().emplace(storage.unsafeGetStorageImpl(), storage.getWeakStorageImpl());
    }
  }

  at::CallbackHandle handle_;
};

}  // namespace

ParameterSwap::ParameterSwap(std::span<const Stage::Member> members,
                             std::span<const at::Tensor> values)
    : members_(members) {
  for (const Stage::Member& member : members) own_.push_back(member.tensor.variable_data());
  for (size_t i = 0; i < members.size(); ++i) members[i].tensor.set_data(values[i]);
}

ParameterSwap::~ParameterSwap() {
  for (size_t i = 0; i < members_.size(); ++i) members_[i].tensor.set_data(own_[i]);
}

at::Tensor call_stage(const Stage& stage, const at::Tensor& input, uint64_t seed) {
  // A stage on a GPU may draw on the host too, as layer drop does.
  const SeedScope on_host(at::kCPU, seed);
  std::optional<SeedScope> on_gpu;
  if (!input.is_cpu()) on_gpu.emplace(input.device(), seed);

  std::vector<int64_t> versions;
  versions.reserve(stage.buffers.size());
  for (const Stage::Member& buffer : stage.buffers) versions.push_back(buffer.tensor._version());
  const at::Tensor output = stage.forward(input.clone());  // it may work in place
  for (size_t i = 0; i < versions.size(); ++i) {
    if (stage.buffers[i].tensor._version() != versions[i]) refuse_mutable(stage.buffers[i]);
  }
  require_rows(stage, input, output);
  return output.contiguous();
}

StageTrial try_stage(const Stage& stage, const at::Tensor& input) {
  std::vector<at::Tensor> before;
  before.reserve(stage.buffers.size());
  for (const Stage::Member& buffer : stage.buffers) before.push_back(buffer.tensor.clone());

  const c10::AutoGradMode with_autograd(true);
  const ResultWatch watch;
  const at::Tensor output =
      call_stage(stage, input.detach().requires_grad_(input.is_floating_point()), /*seed=*/0);
  const int64_t held = ResultWatch::bytes_alive_beside(stage);
  // Some kernels write to running statistics without counting a new version.
  for (size_t i = 0; i < before.size(); ++i) {
    const bool same = before[i].allclose(stage.buffers[i].tensor, 0, 0, /*equal_nan=*/true);
    if (!same) refuse_mutable(stage.buffers[i]);
  }
  return {output.detach(), held};
}

}  // namespace sluice::api
