#include "src/models/transformers_model.h"

#include <map>
#include <string>

#include <ATen/Parallel.h>
#include <ATen/ops/ones.h>
#include <gtest/gtest.h>

#include "src/plan/lanes.h"

namespace sluice::models {
namespace {

// How often "first" is made, if it is read again after `others` tensors of that many elements.
int times_made(int others, int64_t elements) {
  at::set_num_threads(1);
  std::map<std::string, int> made;
  const checkpoint::TensorReader read = piecewise([&](const std::string& name) {
    ++made[name];
    return at::ones({elements});
  });
  float value = 0;
  const Buffer piece{&value, 1, DType::kFp32};
  read("first", 0, piece);
  for (int other = 0; other < others; ++other) read(str(other), 0, piece);
  read("first", 1, piece);
  EXPECT_EQ(value, 1);
  return made["first"];
}

TEST(PiecewiseTest, KeepsManySmallTensorsButFewLargeOnes) {
  EXPECT_EQ(times_made(100, 1000), 1);
  EXPECT_EQ(times_made(3, plan::kLaneBytes), 1);
  EXPECT_EQ(times_made(4, plan::kLaneBytes), 2);
}

}  // namespace
}  // namespace sluice::models
