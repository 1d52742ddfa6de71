#include <cstdlib>

#include <gtest/gtest.h>

#include "tests/dist/test_world.h"

namespace sluice {
namespace {

World* the_world = nullptr;

}  // namespace

World& world() { return *the_world; }

}  // namespace sluice

int main(int argc, char** argv) {
  setenv("SLUICE_TEST_CHAOS", "1", /*replace=*/0);  // streams pause at random
  sluice::World world;
  sluice::the_world = &world;
  if (world.rank() > 0) GTEST_FLAG_SET(brief, true);  // failures only
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
