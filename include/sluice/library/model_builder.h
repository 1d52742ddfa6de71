#pragma once

#include <memory>
#include <string>

#include "sluice/dist/world.h"
#include "sluice/library/options.h"
#include "sluice/model/stage.h"

namespace sluice {

struct ModelSpec;

// Shards a model stage by stage, so that no rank needs all of it at once. Every call is
// collective. Bad input is an InputError on all ranks, and leaves the builder and the module as
// they were.
class ModelBuilder {
 public:
  // `example` is a few rows of input, as large as any that will come. Each stage is tried on it to
  // learn its memory. `world` must outlive the builder and its model.
  ModelBuilder(World& world, const at::Tensor& example, const TrainingOptions& options);
  ModelBuilder(ModelBuilder&& other) noexcept;
  ~ModelBuilder();

  // Appends a stage, with the first rank's parameters and buffers. From then on its parameters are
  // empty, except while Sluice calls it. One that an earlier stage has too stays tied.
  ModelBuilder& add(Stage stage);
  template <class Module>
  ModelBuilder& add(const std::string& name, const Module& module) {
    return add(Stage::of(name, module));
  }

 private:
  friend class ShardedModel;
  std::unique_ptr<ModelSpec> spec_;
};

}  // namespace sluice
