// Highway compiles this file once for each instruction set, and picks one at run time. The loops
// are over a group, so the compiler vectorizes them.

#include "src/optim/compact_kernel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "src/optim/compact_simd.cc"
#include <hwy/foreach_target.h>
// foreach_target.h must come first.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace sluice::optim::HWY_NAMESPACE {
namespace {

// Flattened, so that all that it calls is compiled for this instruction set too.
template <class Update>
HWY_NOINLINE HWY_FLATTEN void update_groups(Update update) {
  for (int64_t i = 0; i < update.elements; i += kGroupElements) {
    update.template run<kGroupElements>(i, WholeGroup());
  }
}

void update_compact(const AdamScalars& scalars, const AdamSlices& slices) {
  with_compact_update(scalars, slices, [](const auto& update) { update_groups(update); });
}

}  // namespace
}  // namespace sluice::optim::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sluice::optim {

HWY_EXPORT(update_compact);

void compact_update_simd(const AdamScalars& scalars, const AdamSlices& slices) {
  HWY_DYNAMIC_DISPATCH(update_compact)(scalars, slices);
}

}  // namespace sluice::optim
#endif
