#include "src/optim/state.h"

#include "sluice/core/error.h"
#include "src/optim/compact_kernel.h"
#include "src/optim/elements.h"

namespace sluice::optim {
namespace {

constexpr uint32_t kToNearest = 0x80000000;  // as noise

bool is_moment(StatePart part) {
  return part == StatePart::kFirstMoment || part == StatePart::kSecondMoment;
}

template <class Code>
void store_codes(Buffer exact, Buffer codes, Buffer scales) {
  for (int64_t first = 0; first < exact.elements; first += kGroupElements) {
    Code::store(
        load_pack<kGroupElements>(exact.as<float>() + first), [](int) { return kToNearest; },
        WholeGroup(), codes.as<uint8_t>() + first,
        scales.as<uint16_t>() + (first / kGroupElements));
  }
}

template <class Code>
void load_codes(Buffer exact, Buffer codes, Buffer scales) {
  for (int64_t i = 0; i < exact.elements; ++i) {
    exact.as<float>()[i] =
        Code::value(codes.as<uint8_t>()[i], scales.as<uint16_t>()[i / kGroupElements]);
  }
}

void check_compact(StatePart part, Buffer exact, Buffer values, Buffer companion) {
  const int64_t group = is_moment(part) ? kGroupElements : 1;
  check(exact.dtype == DType::kFp32 && values.elements == exact.elements &&
            companion.elements * group == exact.elements,
        "compact state does not match its ", exact.elements, " values");
}

bool is_exact_master(StatePart part, Buffer companion) {
  return !is_moment(part) && companion.dtype != DType::kByte;
}

}  // namespace

StoredTypes stored_types(StatePart part, StateFormat format, DType precision) {
  const bool master = !is_moment(part);
  if (format == StateFormat::kFp32 || part == StatePart::kShadow) {
    return master ? StoredTypes{precision, remainder_dtype(precision)} : StoredTypes{DType::kFp32};
  }
  check(precision == DType::kBf16, "compact state for weights of ", name_of(precision));
  if (format == StateFormat::kBf16) return {DType::kBf16};
  return master ? StoredTypes{DType::kBf16, DType::kByte}
                : StoredTypes{DType::kByte, DType::kInt16, kGroupElements};
}

DType exact_type(StatePart part, StateFormat format) {
  const bool wide = format == StateFormat::kFp32 || part == StatePart::kShadow ||
                    (format == StateFormat::kInt8 && part == StatePart::kMaster);
  return wide ? DType::kFp32 : DType::kBf16;
}

void store_state(StatePart part, Buffer exact, Buffer values, Buffer companion) {
  if (companion.empty()) return convert(values, exact);
  if (is_exact_master(part, companion)) return split_master(exact, values, companion);
  check_compact(part, exact, values, companion);
  if (part == StatePart::kFirstMoment) return store_codes<FirstCode>(exact, values, companion);
  if (part == StatePart::kSecondMoment) return store_codes<SecondCode>(exact, values, companion);
  for (int64_t i = 0; i < exact.elements; ++i) {
    store_short_master(tame_nan(exact.as<float>()[i]), kToNearest, values.as<Bf16>()[i],
                       companion.as<int8_t>()[i]);
  }
}

void load_state(StatePart part, Buffer exact, Buffer values, Buffer companion) {
  if (companion.empty()) return convert(exact, values);
  if (is_exact_master(part, companion)) return join_master(exact, values, companion);
  check_compact(part, exact, values, companion);
  if (part == StatePart::kFirstMoment) return load_codes<FirstCode>(exact, values, companion);
  if (part == StatePart::kSecondMoment) return load_codes<SecondCode>(exact, values, companion);
  for (int64_t i = 0; i < exact.elements; ++i) {
    exact.as<float>()[i] = load_short_master(values.as<Bf16>()[i], companion.as<int8_t>()[i]);
  }
}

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

}  // namespace sluice::optim
