#include "bench/main.h"

#include <exception>

#include "sluice/core/log.h"

int main(int argc, char** argv) {
  try {
    return sluice::run_benchmark(argc, argv);
  } catch (const std::exception& error) {
    sluice::log::error(error.what());
    return 1;
  }
}
