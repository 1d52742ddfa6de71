// What a config asks of the model, checked against the model.
#pragma once

#include <cstdint>

#include "src/config/config.h"
#include "src/runtime/export.h"
#include "src/runtime/loaded_model.h"

namespace sluice::train {

runtime::ModelRequest model_request(const config::Config& config);

// With what lora.start_from's adapter decides, and its base as model.path if that is not set.
config::Config with_adapters_settings(config::Config config, const runtime::ModelSource& source);

// Checks it against the model's limit. Under `auto` it is the least that the data may make it.
int64_t sequence_length_of(const models::Architecture& architecture, const config::Config& config);

// Resolves the precision, and checks that the model and the `ranks` allow the rest.
nn::DecoderOptions options_of(const models::Architecture& architecture,
                              const config::Config& config, DeviceKind device, int ranks);

// Adapters are merged on request, and where PEFT could not load their base.
runtime::ExportKind export_kind(const runtime::ModelSource& source, const config::Config& config);

enum class Use : uint8_t { kTraining, kGenerating };
// load_model() with those options, and with model.dropout applied. Collective.
runtime::LoadedModel load_model_for(World& world, const Device& device,
                                    const config::Config& config, runtime::FoundModel found,
                                    Use use = Use::kTraining);

runtime::Runtime::Settings runtime_settings(const config::Config& config);

}  // namespace sluice::train
