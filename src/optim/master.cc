#include "src/optim/master.h"

#include "sluice/core/error.h"
#include "src/optim/elements.h"

namespace sluice {

void check_master(Buffer weights, Buffer remainder, int64_t elements) {
  const bool known = is_fp32_or_bf16(weights.dtype) || weights.dtype == DType::kFp16;
  check(known && weights.elements == elements, weights.elements, " weights of ",
        name_of(weights.dtype), " for ", elements, " parameters");
  const std::optional<DType> dtype = remainder_dtype(weights.dtype);
  const int64_t needed = dtype ? elements : 0;
  check(remainder.elements == needed && (needed == 0 || remainder.dtype == dtype),
        "a remainder of ", remainder.elements, " ", name_of(remainder.dtype), " where ", needed,
        " ", name_of(dtype.value_or(remainder.dtype)), " are needed");
}

void split_master(Buffer master, Buffer weights, Buffer remainder) {
  check(master.dtype == DType::kFp32, "a master of ", name_of(master.dtype));
  check_master(weights, remainder, master.elements);
  if (weights.dtype == DType::kFp16) {
    convert(weights, master);
    return convert(remainder, master);
  }
  with_element_type(weights.dtype, [&]<class Weight>(Weight /*tag*/) {
    for (int64_t i = 0; i < master.elements; ++i) {
      store_master(tame_nan(master.as<float>()[i]), weights.as<Weight>(), remainder.as<int16_t>(),
                   i);
    }
  });
}

void join_master(Buffer master, Buffer weights, Buffer remainder) {
  check(master.dtype == DType::kFp32, "a master of ", name_of(master.dtype));
  check_master(weights, remainder, master.elements);
  if (weights.dtype == DType::kFp16) return convert(master, remainder);
  with_element_type(weights.dtype, [&]<class Weight>(Weight /*tag*/) {
    for (int64_t i = 0; i < master.elements; ++i) {
      master.as<float>()[i] = load_master(weights.as<Weight>(), remainder.as<int16_t>(), i);
    }
  });
}

}  // namespace sluice
