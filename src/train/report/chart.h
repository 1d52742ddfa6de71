// Line charts in SVG, which need no script.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "src/train/report/history.h"
#include "src/train/report/html.h"

namespace sluice::train {

enum class Scale : uint8_t { kLinear, kFromZero, kLog2 };

struct Curve {
  std::string name;
  const Series& points;
};

// Its size does not grow with the run: where steps outnumber its columns, a curve is their mean
// within a band from the least to the greatest. The page styles the classes color-0, color-1...
Html line_chart(const std::string& title, const std::vector<Curve>& curves, Scale scale);

// To a few digits: 2.346, 1.5e-05, 67,400.
std::string format_value(double value);

}  // namespace sluice::train
