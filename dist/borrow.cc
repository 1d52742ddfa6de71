#include "sluice/dist/borrow.h"

#include "dist/mpi_session.h"

namespace sluice {

World borrow_world(MPI_Comm communicator) {
  return World(std::make_unique<MpiSession>(communicator));
}

}  // namespace sluice
