// How a run changes a model's config.json: model.config, and a vocabulary that has grown.
#pragma once

#include <cstdint>
#include <optional>

#include "sluice/core/json.h"

namespace sluice::runtime {

// With model.config merged in. A null removes its key. Keys of the text model go where the config
// has those, and RoPE's may be spelled as in transformers 4 or 5.
Json amended(Json config, const Json& asked);

// The top-level keys that differ, as an adapter records them, and a config with those applied.
Json changes_between(const Json& base, const Json& changed);
Json with_changes(Json base, const Json& changes);

// Nothing stands for the model type's default.
std::optional<int64_t> vocabulary_in(const Json& config);
Json with_vocabulary(Json config, std::optional<int64_t> vocabulary);

}  // namespace sluice::runtime
