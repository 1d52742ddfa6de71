#include "src/kernels/graphs.h"

#ifdef SLUICE_WITH_CUDA
#include <algorithm>
#include <map>

#include <ATen/cuda/CUDAGraph.h>
#endif

namespace sluice::kernels {

#ifdef SLUICE_WITH_CUDA
namespace allocator = c10::cuda::CUDACachingAllocator;

class Graphs::Pool {
 public:
  explicit Pool(int64_t bytes) : bytes_(bytes) {}
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  ~Pool() {
    graphs_.clear();
    try {
      allocator::emptyCache(id_);
    } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): the GPU has failed before
    }
  }

  void run(int64_t key, const std::function<void()>& work) {
    if (const auto found = graphs_.find(key); found != graphs_.end())
      return found->second->replay();
    work();  // which also makes all that is made on first use
    make_room();
    graphs_[key] = capture(work);
  }

 private:
  // During a capture the allocator does not give back its unused memory, however short it is.
  // Giving it back every time would make each step of GRPO map its activations again.
  void make_room() const {
    const c10::DeviceIndex device = c10::cuda::current_device();
    size_t free = 0;
    size_t total = 0;
    C10_CUDA_CHECK(cudaMemGetInfo(&free, &total));
    const auto cap =
        static_cast<int64_t>(allocator::getMemoryFraction(device) * static_cast<double>(total));
    const int64_t held = allocator::getDeviceStats(device).reserved_bytes[0].current;
    if (std::min(static_cast<int64_t>(free), cap - held) < bytes_) allocator::emptyCache();
  }

  std::unique_ptr<at::cuda::CUDAGraph> capture(const std::function<void()>& work) const {
    auto graph = std::make_unique<at::cuda::CUDAGraph>();
    graph->capture_begin(id_, cudaStreamCaptureModeThreadLocal);  // other threads go on
    try {
      work();
    } catch (...) {
      graph->capture_end();  // so that the run can still save
      throw;
    }
    graph->capture_end();
    return graph;
  }

  int64_t bytes_;
  c10::MempoolId_t id_ = at::cuda::graph_pool_handle();
  std::map<int64_t, std::unique_ptr<at::cuda::CUDAGraph>> graphs_;
};
#else
class Graphs::Pool {
 public:
  explicit Pool(int64_t /*bytes*/) {}
  static void run(int64_t /*key*/, const std::function<void()>& work) { work(); }
};
#endif

Graphs::Graphs(int64_t pool_bytes) : pool_(std::make_unique<Pool>(pool_bytes)) {}
Graphs::~Graphs() = default;

void Graphs::run(int64_t key, const std::function<void()>& work) { pool_->run(key, work); }

}  // namespace sluice::kernels
