// Dual numbers, with which a formula gives its derivative along with its value. No LibTorch.
#pragma once

#include <algorithm>
#include <cmath>

namespace sluice::objectives {

// A value, and its derivative by the one number that was made a variable.
struct Dual {
  // NOLINTNEXTLINE(google-explicit-constructor): a constant is a number like any other
  Dual(double number, double derivative = 0) : value(number), slope(derivative) {}
  static Dual variable(double number) { return {number, 1}; }

  friend Dual operator+(Dual a, Dual b) { return {a.value + b.value, a.slope + b.slope}; }
  friend Dual operator-(Dual a, Dual b) { return {a.value - b.value, a.slope - b.slope}; }
  friend Dual operator-(Dual a) { return {-a.value, -a.slope}; }
  friend Dual operator*(Dual a, Dual b) {
    return {a.value * b.value, (a.slope * b.value) + (a.value * b.slope)};
  }
  friend Dual operator/(Dual a, double b) { return {a.value / b, a.slope / b}; }

  // In a tie, both keep their first argument.
  friend Dual min(Dual a, Dual b) { return b.value < a.value ? b : a; }
  friend Dual max(Dual a, Dual b) { return b.value > a.value ? b : a; }

  friend Dual exp(Dual a) { return {std::exp(a.value), a.slope * std::exp(a.value)}; }
  friend Dual expm1(Dual a) { return {std::expm1(a.value), a.slope * std::exp(a.value)}; }
  friend Dual ln(Dual a) { return {std::log(a.value), a.slope / a.value}; }
  friend Dual log_sigmoid(Dual a) {
    const double result = std::min(a.value, 0.0) - std::log1p(std::exp(-std::abs(a.value)));
    return {result, a.slope * std::exp(result - a.value)};
  }
  friend Dual sigmoid(Dual a) { return exp(log_sigmoid(a)); }

  double value;
  double slope;
};

}  // namespace sluice::objectives
