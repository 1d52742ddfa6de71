// What makes two runs the same run.
#pragma once

#include <string>
#include <vector>

#include "sluice/core/json.h"
#include "src/train/setup.h"

namespace sluice::train {

// Every setting that changes the result, by dotted key. Model, tokenizer and data stand there as
// checksums of their content, so files may move but not change. Collective.
Json fingerprint_of(World& world, const Workload& work,
                    const std::optional<std::string>& base_digest = std::nullopt);

// Whether version 0.1.0 made it.
bool is_of_first_release(const Json& fingerprint);

// The model's entry in that. It begins with a quick checksum, and the digest of all its weights
// follows once that is known. On the first rank.
std::string model_identity(const runtime::LoadedModel& model,
                           const std::optional<std::string>& base_digest);
std::string model_identity(const Json& config,
                           const checkpoint::InitialState& weights);  // only its beginning
// Two entries match if they agree as far as both go.
bool same_identity(const Json& one, const Json& other);

// A run that goes on keeps what its `auto` settings and the defaults once stood for, unless
// checkpoint.allow_changes lists them.
void keep_automatic_settings(config::Config& config, const Json& earlier);

// The keys that differ. One that `earlier` lacks, being older than the key, counts as its default.
std::vector<std::string> changed_keys(const Json& earlier, const Json& now);

// An InputError if any that differ are not in checkpoint.allow_changes. `source` has `earlier`.
void require_same_run(const Json& earlier, const Json& now, const config::Config& config,
                      const std::string& source);

}  // namespace sluice::train
