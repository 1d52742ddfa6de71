#include "src/model/model.h"

#include "sluice/core/text.h"
#include "src/model/embedding.h"
#include "src/model/transformer_layer.h"

namespace sluice {
namespace {

std::vector<std::string> projections_in(const UnitBuilder& layer) {
  std::vector<std::string> names;
  for (const NamedTensor& tensor : layer.layout.units[layer.unit].tensors()) {
    if (tensor.shape.size() == 1) continue;
    const std::string name = tensor.name.substr(layer.prefix.size());
    names.push_back(name.substr(0, name.rfind(".weight")));
  }
  return names;
}

}  // namespace

Model::Model(const Architecture& architecture, const ModelOptions& options)
    : Network{{.precision = options.precision,
               .sequence_length = options.sequence_length,
               .sequences_per_row = options.sequences_per_row,
               .sequence_parallel = options.sequence_parallel,
               .shadow = options.reference,
               .fp8 = options.fp8}} {
  const bool gpt2 = architecture.family == Family::kGpt2;
  const auto new_unit = [&](const std::string& name, const std::string& path = "") {
    return UnitBuilder{
        layout,
        architecture,
        options.lora,
        layout.add_unit(name, {options.precision, options.frozen || options.lora.enabled
                                                      ? std::nullopt
                                                      : std::optional(options.state)}),
        (gpt2 ? "transformer." : "model.") + path,
        {},
        {options.precision, options.state}};
  };

  auto embedding = std::make_unique<Embedding>(new_unit("embedding"));
  const auto tied = architecture.tied ? std::optional(embedding->table()) : std::nullopt;
  body.push_back(std::move(embedding));

  std::shared_ptr<RopeTable> rope;
  if (architecture.rope) {
    rope = std::make_shared<RopeTable>(*architecture.rope, options.sequence_length);
    layout.constant_bytes = options.sequence_length * architecture.head_dim * size_of(DType::kFp32);
  }
  for (size_t i = 0; i < architecture.layers.size(); ++i) {
    UnitBuilder builder = new_unit(str("layer ", i), str(gpt2 ? "h." : "layers.", i, "."));
    if (options.lora.enabled)
      builder.adapter_unit =
          layout.add_unit(str("adapters ", i), {options.precision, options.state});
    body.push_back(
        std::make_unique<TransformerLayer>(builder, options, architecture.layers[i], rope));
    if (builder.adapter_unit) lora_targets = options.lora.resolve_targets(projections_in(builder));
  }
  head = std::make_unique<Head>(new_unit("head"), options, tied);
}

}  // namespace sluice
