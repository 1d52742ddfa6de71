#pragma once

#include <functional>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

namespace sluice {

// A torch::nn::Module as one stage of a model: a function from a tensor of rows to another, in
// which no row depends on the others.
struct Stage {
  struct Member {
    std::string name;
    at::Tensor tensor;  // the very one that `forward` uses
  };

  // `module` is a ModuleHolder or a shared pointer.
  template <class Module>
  static Stage of(const std::string& name, const Module& module) {
    Stage stage{name, {}, {}, [held = module](const at::Tensor& input) mutable -> at::Tensor {
                  return held->forward(input);
                }};
    for (const auto& item : module->named_parameters()) {
      stage.parameters.push_back({name + "." + item.key(), item.value()});
    }
    for (const auto& item : module->named_buffers()) {
      stage.buffers.push_back({name + "." + item.key(), item.value()});
    }
    return stage;
  }

  std::string name;
  std::vector<Member> parameters;  // those that require no gradient are frozen
  std::vector<Member> buffers;     // must not change
  std::function<at::Tensor(const at::Tensor&)> forward;
};

}  // namespace sluice
