#include "core/profiler_range.h"

#ifdef SLUICE_WITH_CUDA
#include <nvtx3/nvToolsExt.h>
#endif

namespace sluice {

#ifdef SLUICE_WITH_CUDA
ProfilerRange::ProfilerRange(const std::string& name) { nvtxRangePushA(name.c_str()); }
ProfilerRange::~ProfilerRange() { nvtxRangePop(); }
#else
ProfilerRange::ProfilerRange(const std::string& /*name*/) {}
ProfilerRange::~ProfilerRange() = default;
#endif

}  // namespace sluice
