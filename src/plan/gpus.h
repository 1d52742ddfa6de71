// The common GPUs, so that a run can be planned for a machine that is not here.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "src/plan/machine.h"

namespace sluice::plan {

// The figures are the maker's, each in units a second.
struct Gpu {
  // In any case, and with or without dashes. An InputError lists the known ones.
  static const Gpu& named(const std::string& name);
  static std::vector<std::string> names();

  // What can be reached of those figures. Only the H100's have been measured, and every other card
  // is taken to reach the same share of its own.
  Rates rates() const;

  std::string_view name;
  double memory_gib;  // as the driver reports it
  double bf16_flops;  // dense, with sums in fp32
  double memory_bytes;
  double pcie_bytes;    // each way
  double nvlink_bytes;  // each way; 0 if its peers are reached over PCIe
  bool has_fp8;
  // What such a card usually comes with.
  int host_gib;
  int cores;
};

}  // namespace sluice::plan
