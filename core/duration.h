#pragma once

#include "core/fields.h"

namespace sluice::codec {

// A time above 0, in seconds, written with units: "45s", "3h50m", "1.5d".
Codec<double> duration();

}  // namespace sluice::codec
