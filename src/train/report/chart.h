// Line charts in SVG, which need no script.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "src/train/report/history.h"
#include "src/train/report/html.h"

namespace sluice::train {

enum class Scale : uint8_t { kLinear, kFromZero, kLog2 };

struct Curve {
  std::string name;
  const Series& points;
  size_t color = 0;
  std::optional<Point> best;  // gets a ring
};

// Its size does not grow with the run: where steps outnumber its columns, a curve is their mean
// within a band from the least to the greatest.
Html line_chart(const std::string& title, const std::vector<Curve>& curves, Scale scale);

// The CSS classes of a color. When the colors run out they come again, with dashes.
std::string color_classes(size_t color);
// What stands for that color in a legend.
Html swatch(size_t color);

// To a few digits: 2.346, 1.5e-05, 67,400.
std::string format_value(double value);

}  // namespace sluice::train
