#include "dist/versions.h"

#include <algorithm>
#include <array>

#include <mpi.h>

#include "sluice/core/text.h"

#ifdef SLUICE_WITH_CUDA
#include <cuda_runtime_api.h>
#include <nccl.h>
#endif

namespace sluice {

// Only the name and number: both Open MPI and MPICH go on to describe their build.
std::string mpi_version() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  if (MPI_Get_library_version(text.data(), &length) != MPI_SUCCESS) return "unknown";
  std::string version = text.data();
  std::ranges::replace(version, '\t', ' ');
  return version.substr(0, version.find_first_of(",\n"));
}

#ifdef SLUICE_WITH_CUDA

std::string cuda_version() {
  const auto dotted = [](int code) { return str(code / 1000, ".", code % 1000 / 10); };
  int driver = 0;
  const bool has_driver = cudaDriverGetVersion(&driver) == cudaSuccess && driver > 0;
  return str(dotted(CUDART_VERSION), has_driver ? ", driver " + dotted(driver) : ", no driver");
}

std::string nccl_version() {
  int code = 0;
  if (ncclGetVersion(&code) != ncclSuccess) return "unknown";
  return str(code / 10000, ".", code % 10000 / 100, ".", code % 100);
}

#else

std::string cuda_version() { return "not in this build"; }
std::string nccl_version() { return "not in this build"; }

#endif

}  // namespace sluice
