#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "sluice/dist/world.h"
#include "sluice/library/options.h"
#include "src/checkpoint/checksum.h"
#include "src/model/module_block.h"

namespace sluice {

// What a ModelBuilder collects, and a ShardedModel takes over.
struct ModelSpec {
  World& world;
  TrainingOptions options;
  std::unique_ptr<Device> device;
  Network network;

  std::map<std::string, ModuleBlock::ParameterRef> homes;  // by every name of each parameter
  std::map<const c10::TensorImpl*, ModuleBlock::ParameterRef> sharded;
  std::set<const c10::TensorImpl*> buffers;
  std::vector<std::vector<float>> shards;  // this rank's, by unit, until the engine has them
  Checksum constants;                      // what no checkpoint holds: frozen weights and buffers

  at::Tensor example;      // as the stages so far have left it
  at::Tensor rank_inputs;  // of the call under way, for the first block
};

}  // namespace sluice
