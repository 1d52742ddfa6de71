// A program that owns MPI, as one that embeds Sluice does.
#include <csignal>
#include <cstdlib>
#include <vector>

#include <gtest/gtest.h>
#include <mpi.h>

#include "dist/launch.h"
#include "sluice/core/error.h"
#include "sluice/dist/borrow.h"
#include "tests/dist/test_world.h"
#include "tests/support/errors.h"

namespace sluice {
namespace {

World* the_world = nullptr;

std::vector<void (*)(int)> signal_handlers() {
  std::vector<void (*)(int)> handlers;
  for (int number = 1; number < SIGRTMIN - 2; ++number) {
    struct sigaction action{};
    sigaction(number, nullptr, &action);
    handlers.push_back(action.sa_handler);
  }
  return handlers;
}

auto borrowing(MPI_Comm communicator) {
  return [communicator] { borrow_world(communicator); };
}

int run_tests() {
  const std::vector<void (*)(int)> handlers = signal_handlers();
  // In reverse, so that no rank's number in MPI_COMM_WORLD will do by chance.
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm reversed = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, 0, -rank, &reversed);
  World world = borrow_world(reversed);
  the_world = &world;
  EXPECT_EQ(world.rank(), world.size() - 1 - rank);
  const int status = RUN_ALL_TESTS();

  EXPECT_EQ(signal_handlers(), handlers);
  MPI_Errhandler handler = MPI_ERRHANDLER_NULL;
  MPI_Comm_get_errhandler(reversed, &handler);
  EXPECT_EQ(handler, MPI_ERRORS_ARE_FATAL);
  EXPECT_EQ(borrow_world(MPI_COMM_SELF).size(), 1);
  EXPECT_THAT(borrowing(MPI_COMM_NULL), throws<InputError>("MPI_COMM_NULL"));
  return status;
}

}  // namespace

World& world() { return *the_world; }

}  // namespace sluice

int main(int argc, char** argv) {
  setenv("SLUICE_TEST_CHAOS", "1", /*replace=*/0);  // streams pause at random
  if (std::getenv("SLUICE_TEST_SHARE_GPU") != nullptr) sluice::pose_as_separate_host();
  testing::InitGoogleTest(&argc, argv);
  EXPECT_THAT(sluice::borrowing(MPI_COMM_WORLD),
              sluice::throws<sluice::InputError>("MPI_Init_thread"));
  const bool refused = !testing::Test::HasFailure();
  int provided = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_SERIALIZED, &provided);
  const int status = sluice::run_tests();
  MPI_Finalize();  // fails if Sluice has done it
  return refused && !testing::Test::HasFailure() ? status : 1;
}
