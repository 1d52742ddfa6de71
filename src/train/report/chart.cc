#include "src/train/report/chart.h"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <iterator>
#include <limits>
#include <ranges>

#include "sluice/core/text.h"

namespace sluice::train {
namespace {

// In the SVG's units.
constexpr double kWidth = 520;
constexpr double kHeight = 230;
constexpr double kLeft = 66;
constexpr double kRight = kWidth - 32;
constexpr double kTop = 10;
constexpr double kBottom = kHeight - 24;

constexpr double kColumns = 220;
constexpr size_t kMostDots = 30;
constexpr double kTicks = 5;
constexpr size_t kColors = 6;  // in the style sheet

std::string units(double position) { return format_fixed(position, 1); }

std::string describe_best(const Point& best) {
  return str("best ", format_value(best.value), " at step ", format_value(best.step));
}

// The steps that fall in one column of the chart.
struct Column {
  double first = 0;
  double last = 0;
  double least = 0;
  double greatest = 0;
  double mean = 0;
  double count = 0;

  double step() const { return (first + last) / 2; }
};

struct Range {
  double low = std::numeric_limits<double>::max();
  double high = std::numeric_limits<double>::lowest();

  void include(double value) {
    low = std::min(low, value);
    high = std::max(high, value);
  }
};

// From values to positions, with ticks at round values.
class Axis {
 public:
  // With `whole`, ticks are whole numbers.
  Axis(Range range, bool whole, double from, double to) : range_(range), from_(from), to_(to) {
    const double size = std::max(std::abs(range.low), std::abs(range.high));
    const double flat = whole ? 0 : 5e-3 * size;  // its ticks' labels would all be equal
    if (range.high - range.low <= flat) {
      const double margin = whole || size == 0 ? 1 : size / 100;
      range_ = {range.low - margin, range.high + margin};
    }
    const double rough = (range_.high - range_.low) / kTicks;
    const double power = std::pow(10, std::floor(std::log10(rough)));
    for (const double factor : {10, 5, 2, 1}) {
      if (factor * power >= rough) interval_ = factor * power;
    }
    if (whole) interval_ = std::max(1.0, interval_);
  }

  void widen_to_ticks() {
    range_ = {std::floor(range_.low / interval_) * interval_,
              std::ceil(range_.high / interval_) * interval_};
  }

  double operator()(double value) const {
    return from_ + ((to_ - from_) * (value - range_.low) / (range_.high - range_.low));
  }

  std::vector<double> ticks() const {
    constexpr double kRounding = 1e-9;
    std::vector<double> values;
    const double first = std::ceil((range_.low / interval_) - kRounding);
    for (int i = 0; i <= 2 * kTicks && first + i <= (range_.high / interval_) + kRounding; ++i) {
      values.push_back((first + i) * interval_);
    }
    return values;
  }

 private:
  Range range_;
  double from_;
  double to_;
  double interval_ = 1;
};

class Plot {
 public:
  Plot(const std::vector<Curve>& curves, Scale scale)
      : scale_(scale),
        x_(range_of(curves, [](const Point& point) { return point.step; }), true, kLeft, kRight),
        y_(heights_of(curves), scale == Scale::kLog2, kBottom, kTop) {
    y_.widen_to_ticks();
  }

  Html grid() const {
    Html html;
    for (const double tick : y_.ticks()) {
      const std::string y = units(y_(tick));
      html +=
          Html::element("path", {{"class", "grid"}, {"d", str("M", kLeft, " ", y, "H", kRight)}});
      html += Html::element("text", {{"class", "y"}, {"x", units(kLeft - 8)}, {"y", y}},
                            format_value(scale_ == Scale::kLog2 ? std::exp2(tick) : tick));
    }
    for (const double tick : x_.ticks()) {
      html +=
          Html::element("text", {{"class", "x"}, {"x", units(x_(tick))}, {"y", units(kHeight - 6)}},
                        format_value(tick));
    }
    return html;
  }

  Html draw(const Curve& curve) const {
    const std::vector<Column> columns = columns_of(curve.points);
    std::string line;
    std::string band;
    Html marks;
    for (const Column& column : columns) {
      line += at(column.step(), column.mean);
      band += at(column.step(), column.greatest);
      marks += Html::element("circle",
                             {{"class", columns.size() <= kMostDots ? "dot shown" : "dot"},
                              {"cx", units(x_(column.step()))},
                              {"cy", units(y_(height(column.mean)))},
                              {"r", "3"}},
                             tag("title", describe(curve, column)));
    }
    for (const Column& column : std::views::reverse(columns))
      band += at(column.step(), column.least);
    if (curve.best) {
      marks += Html::element("circle",
                             {{"class", "best"},
                              {"cx", units(x_(curve.best->step))},
                              {"cy", units(y_(height(curve.best->value)))},
                              {"r", "6.5"}},
                             tag("title", describe_best(*curve.best)));
    }
    const bool merged = columns.size() < curve.points.size();
    return (merged ? Html::element("polygon", {{"points", band}}) : Html()) +
           Html::element("polyline", {{"points", line}}) + marks;
  }

 private:
  template <class Of>
  static Range range_of(const std::vector<Curve>& curves, Of of) {
    Range range;
    for (const Curve& curve : curves) {
      for (const Point& point : curve.points) range.include(of(point));
    }
    return range;
  }

  Range heights_of(const std::vector<Curve>& curves) const {
    Range range = range_of(curves, [&](const Point& point) { return height(point.value); });
    if (scale_ == Scale::kFromZero) {
      range.include(0);
      if (range.high == 0) range.include(1);
    }
    return range;
  }

  double height(double value) const {
    return scale_ == Scale::kLog2 ? std::log2(std::max(value, 1e-30)) : value;
  }

  std::string at(double step, double value) const {
    return str(units(x_(step)), ",", units(y_(height(value))), " ");
  }

  std::vector<Column> columns_of(const Series& points) const {
    const auto index_of = [&](double step) {
      return std::min(std::floor((x_(step) - kLeft) / (kRight - kLeft) * kColumns), kColumns - 1);
    };
    std::vector<Column> columns;
    for (const auto& [step, value] : points) {
      if (columns.empty() || index_of(step) != index_of(columns.back().first)) {
        columns.push_back({.first = step, .least = value, .greatest = value});
      }
      Column& column = columns.back();
      column.last = step;
      column.least = std::min(column.least, value);
      column.greatest = std::max(column.greatest, value);
      column.mean += (value - column.mean) / ++column.count;
    }
    return columns;
  }

  static std::string describe(const Curve& curve, const Column& column) {
    const std::string value = str(curve.name, " ", format_value(column.mean));
    if (column.count == 1) return str(value, " at step ", format_value(column.first));
    return str(value, " (", format_value(column.least), " to ", format_value(column.greatest),
               ") in steps ", format_value(column.first), " to ", format_value(column.last));
  }

  Scale scale_;
  Axis x_;
  Axis y_;
};

}  // namespace

Html line_chart(const std::string& title, const std::vector<Curve>& curves, Scale scale) {
  std::vector<Curve> drawn;
  std::ranges::copy_if(curves, std::back_inserter(drawn),
                       [](const Curve& curve) { return !curve.points.empty(); });
  if (drawn.empty()) return tag("figure", tag("h2", title) + tag("p", "note", "No finite values."));

  const Plot plot(drawn, scale);
  Html picture = plot.grid();
  Html legend;
  for (const Curve& curve : drawn) {
    picture += tag("g", color_classes(curve.color).c_str(), plot.draw(curve));
    legend += tag("span", swatch(curve.color) +
                              str(curve.name, ", last ", format_value(curve.points.back().value),
                                  curve.best ? ", " + describe_best(*curve.best) : ""));
  }
  const Html svg = Html::element("svg",
                                 {{"viewBox", str("0 0 ", kWidth, " ", kHeight)},
                                  {"role", "img"},
                                  {"aria-label", title + " by step"}},
                                 picture);
  return tag("figure", tag("h2", title) + svg + tag("figcaption", legend));
}

std::string color_classes(size_t color) {
  return str("color-", color % kColors, color / kColors % 2 == 1 ? " dashed" : "");
}

Html swatch(size_t color) { return tag("i", color_classes(color).c_str(), {}); }

std::string format_value(double value) {
  const bool is_count = std::abs(value) >= 1e3 && std::abs(value) < 1e15;
  return is_count ? format_count(std::llround(value)) : str(std::setprecision(4), value + 0.0);
}

}  // namespace sluice::train
