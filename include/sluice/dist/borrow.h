#pragma once

#include <mpi.h>

#include "sluice/dist/world.h"

namespace sluice {

// A World of `communicator`'s ranks, for a program that starts and ends MPI itself. Collective.
//
// It works on a duplicate, so its messages never meet the program's, and the program's error
// handler stays. MPI must offer MPI_THREAD_SERIALIZED. At that level, the program may use MPI only
// while no call of Sluice's is running and no collective of a Communicator is pending.
World borrow_world(MPI_Comm communicator);

}  // namespace sluice
