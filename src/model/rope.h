#pragma once

#include <cstdint>
#include <optional>

#include "sluice/core/json.h"
#include "src/model/architecture.h"

namespace sluice {

class ModelConfig;

// Sets `rope` and `longer_rows_work`, from `head_dim`, `max_positions` and the config's RoPE keys.
void read_rope(const ModelConfig& config, Architecture& architecture);

// A model's config with its RoPE spelled for both transformers 4 and 5, since each ignores the
// other's keys. With `longer_rows`, that length becomes its limit, and the angles stay the same.
Json with_portable_rope(Json config, std::optional<int64_t> longer_rows);

}  // namespace sluice
