// LibTorch's process-wide state. The trainer owns the process, so it sets these; the engine, which
// other programs may embed, does not.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "sluice/core/device.h"

namespace sluice::runtime {

// Of the headers that Sluice was built with.
std::string libtorch_version();

// Call it first, while the process has one thread: it may change the environment. It also
// sets the allocator that counts the CPU's tensors.
void prepare_process();

// Like returning from main(), but it may skip the static destructors: LibTorch's take a third of a
// short command's time.
[[noreturn]] void end_process(int status);

// Sets the compute threads, unless OMP_NUM_THREADS does.
void prepare_libtorch(const Device& device, int threads);

// The most that LibTorch's tensors have taken of the device. On a GPU that is what its allocator
// reserved, including what it could not reuse.
int64_t peak_tensor_bytes(const Device& device);
void reset_peak_tensor_bytes(const Device& device);

// On a GPU, lets LibTorch's allocator take only `bytes` more than it holds now, until the result is
// let go. It then gives back its unused memory sooner, and fails if that is not enough.
std::shared_ptr<void> cap_tensor_bytes(const Device& device, int64_t bytes);

}  // namespace sluice::runtime
