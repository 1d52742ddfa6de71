#include "sluice/scaler/config.h"

#include "core/fields.h"
#include "sluice/core/error.h"

namespace sluice {

void ScalerConfig::declare(Fields& fields) {
  // A scale and its inverse must both be ordinary fp32 numbers.
  const Codec<double> scale = codec::number({.min = 1e-30, .max = 1e30});
  fields.add("scaler.initial_scale", initial_scale, scale,
             "The first factor on the loss under fp16");
  fields.add("scaler.growth_factor", growth_factor, codec::number({.min = 1}),
             "Multiplies the scale after a run of clean steps");
  fields.add("scaler.backoff_factor", backoff_factor,
             codec::number({.max = 1, .excludes_min = true}),
             "Multiplies the scale after an overflow; with both factors at 1 the scale is fixed");
  fields.add("scaler.growth_interval", growth_interval, codec::integer(1),
             "Steps in a row without overflow after which the scale grows");
  fields.add("scaler.hysteresis", hysteresis, codec::integer(1),
             "Overflows since the scale last grew that it takes to lower it");
  fields.add("scaler.min_scale", min_scale, scale, "The floor; an overflow there ends the run");
}

void ScalerConfig::validate() const {
  // A config made in C++ has passed no codec yet.
  ScalerConfig copy = *this;
  Fields fields;
  copy.declare(fields);
  fields.read(fields.to_json(), "the scaler's config");

  if (initial_scale < min_scale && !is_fixed()) {
    throw InputError("scaler.initial_scale is ", initial_scale,
                     "; expected at least scaler.min_scale, which is ", min_scale);
  }
}

}  // namespace sluice
