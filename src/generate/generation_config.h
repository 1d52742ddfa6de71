// A model's generation_config.json, read as transformers' generate() reads it. No LibTorch.
#pragma once

#include "sluice/core/json.h"
#include "src/generate/config.h"

namespace sluice::generate {

// A setting that would make transformers generate in a way that Sluice has not is an InputError.
SamplingConfig read_generation_config(const Json& settings);

}  // namespace sluice::generate
