#!/usr/bin/env bash
# sanitize.sh BUILD JOBS LAYER...
#
# Runs the layers' tests under ThreadSanitizer, in BUILD-thread, and under AddressSanitizer with
# UndefinedBehaviorSanitizer, in BUILD-address. Neither build has CUDA or optimization.
set -euo pipefail
cd "$(dirname "$0")/.."

build=${1:?usage: $0 BUILD JOBS LAYER...}
jobs=$2
layers=("${@:3}")

# LibTorch's OpenMP is not instrumented, so its synchronization cannot be seen. Hence one compute
# thread.
export TSAN_OPTIONS=halt_on_error=1
export UBSAN_OPTIONS=halt_on_error=1:print_stacktrace=1
export OMP_NUM_THREADS=1
# Property tests are many times slower here, and have had their full run in `make test`.
export SLUICE_TEST_CASES=20 GTEST_BRIEF=1

# The sanitizers of GCC 12 and 13 cannot cope with the address randomization of recent kernels.
fixed_addresses=(setarch -R)
"${fixed_addresses[@]}" true 2>/dev/null || fixed_addresses=()

run() { "${fixed_addresses[@]}" timeout 900 "$@"; }

for sanitizers in thread address,undefined; do
  folder=$build-${sanitizers%,*}
  cmake -S . -B "$folder" -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=None -DSLUICE_CUDA=OFF \
    -DCMAKE_UNITY_BUILD_BATCH_SIZE=0 -DSLUICE_SANITIZE=$sanitizers \
    ${MPICXX:+"-DMPI_CXX_COMPILER=$MPICXX"}
  cmake --build "$folder" -j "$jobs" --target "${layers[@]/%/_test}"
  for layer in "${layers[@]}"; do
    echo "== $layer under $sanitizers"
    run "$folder/bin/${layer}_test"
    if [[ $layer == dist ]]; then
      # MPI keeps memory to the end. The run with no launcher has looked for our own leaks.
      ASAN_OPTIONS=detect_leaks=0 TSAN_OPTIONS=$TSAN_OPTIONS:suppressions=tests/dist/mpi.tsan \
        run scripts/mpirun.sh -n 3 "$folder/bin/dist_test"
    fi
  done
done
