// Gemma 3 from 4B on, which has a vision tower beside its text model.
#include "src/models/decoder_config.h"
#include "src/models/families.h"

namespace sluice::models::families {

Architecture gemma3(const formats::ModelConfig& given) {
  Architecture model = text_model_of(given, "gemma3_text");
  model.head.soft_cap = 0;  // this class of transformers never applies it
  return model;
}

}  // namespace sluice::models::families
