#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "sluice/library/model_builder.h"
#include "src/api/stage_pass.h"
#include "src/checkpoint/checksum.h"

namespace sluice {

// What a ModelBuilder collects, and a ShardedModel takes over.
struct ModelSpec {
  World& world;
  TrainingOptions options;
  std::unique_ptr<Device> device;
  plan::ModelLayout layout;
  std::vector<api::StageBlock> stages;

  std::map<std::string, api::ParameterRef> refs;  // by every name of each parameter
  std::map<const c10::TensorImpl*, api::ParameterRef> sharded;
  std::set<const c10::TensorImpl*> buffers;
  std::vector<std::vector<float>> shards;  // this rank's, by unit, until the engine has them
  checkpoint::Checksum constants;          // what no checkpoint holds: frozen weights and buffers

  at::Tensor example;  // as the stages so far have left it
};

}  // namespace sluice
