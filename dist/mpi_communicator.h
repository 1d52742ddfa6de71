#pragma once

#include <memory>

#include "dist/mpi_session.h"
#include "sluice/dist/communicator.h"

namespace sluice {

// Collectives on host memory, which run on `stream`, a HostStream. All ranks must make their
// communicators in the same order. Each is independent of the others, and must not outlive
// `session`.
//
// Sums are taken here, in rank order, so their bits do not depend on the MPI library's algorithms.
std::unique_ptr<Communicator> make_mpi_communicator(MpiSession& session,
                                                    std::unique_ptr<Stream> stream);

}  // namespace sluice
