#pragma once

#include <cstdint>
#include <functional>
#include <memory>

namespace sluice::kernels {

// CUDA graphs, which repeat some work on the current stream at the cost of one launch.
//
// The work must wait for nothing on the host, read and write only tensors that stay where they are,
// and keep none that it makes. Those come from a pool, which all these graphs share.
class Graphs {
 public:
  // The pool is expected to take up to `pool_bytes`.
  explicit Graphs(int64_t pool_bytes);
  ~Graphs();

  // Does `work` and captures it, if `key` is new. Else it replays what it has captured.
  void run(int64_t key, const std::function<void()>& work);

 private:
  class Pool;
  std::unique_ptr<Pool> pool_;
};

}  // namespace sluice::kernels
