// Mistral Small 3.1 and later, and Ministral 3, which have a vision tower beside their text model.
#include "src/models/decoder_config.h"
#include "src/models/families.h"

namespace sluice::models::families {

Architecture mistral3(const formats::ModelConfig& given) { return text_model_of(given, "mistral"); }

}  // namespace sluice::models::families
