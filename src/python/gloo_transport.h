#pragma once

#include <memory>
#include <vector>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "dist/transport.h"

namespace sluice::python {

// For the ranks of torchrun, which has no MPI. `group` is Gloo's, and is used for nothing else.
std::unique_ptr<Transport> make_gloo_transport(c10::intrusive_ptr<c10d::Backend> group,
                                               std::vector<int> node_ranks);

}  // namespace sluice::python
