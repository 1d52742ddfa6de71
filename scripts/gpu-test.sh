#!/usr/bin/env bash
# gpu-test.sh BUNDLE [STEP ...]
#
# Runs the GPU tests from a bundle that `make gpu-bundle` made, and builds nothing. The steps are
# the layers (core, optim, ...), LAYER_on_RANKS, e2e, python and python_on_RANKS; by default, all of
# them. Each runs for at most STEP_SECONDS (420), with its output in LOGS (BUNDLE-logs).
set -euo pipefail

bundle=$(realpath "${1:?usage: $0 BUNDLE [STEP ...]}")
steps=("${@:2}")
logs=$(realpath -m "${LOGS:-$bundle-logs}")
limit=${STEP_SECONDS:-420}
cd "$(dirname "$0")/.."

if [[ ! -f $bundle/env.sh ]]; then
  echo "error: $bundle is not a bundle. Run \`make gpu-bundle\` elsewhere, and copy it" >&2
  exit 2
fi
# shellcheck source=scripts/gpu-env.sh
. "$bundle/env.sh"
export SLUICE_TEST_REQUIRE_GPU=1 GTEST_COLOR=no PYTHONUNBUFFERED=1
export OMP_NUM_THREADS=1 # OpenMP's threads spin, which crawls when steps share the cores

if ((${#steps[@]} == 0)); then
  for program in "$bundle"/bin/*_test; do steps+=("$(basename "$program" _test)"); done
  steps+=(dist_on_2 dist_on_3 scaler_on_3 api_on_3 e2e python python_on_2)
fi

# Runs the step $1, and prints its line of the summary.
run_step() {
  local command scratch status=0 start=$SECONDS verdict
  # With the bundle's package, since the checkout's has no extension here.
  local python=(python3 -m pytest -v --tb=short --durations=5 -p no:cacheprovider
    -o "pythonpath='$bundle/python' tests/e2e" tests/module/cases_gpu.py)
  case $1 in
    python) command=("${python[@]}" -n 6 --dist worksteal) ;;
    # After a failure, the ranks would be in different tests.
    python_on_*)
      command=(env SLUICE_TEST_SHARE_GPU=1
        scripts/mpirun.sh -n "${1#*_on_}" "${python[@]}" -x -k shard)
      ;;
    *_on_*)
      command=(env SLUICE_TEST_SHARE_GPU=1
        scripts/mpirun.sh -n "${1#*_on_}" "$bundle/bin/${1%_on_*}_test")
      ;;
    e2e) command=(python3 -m pytest -v -n 8 --dist worksteal -m gpu tests/e2e/test_gpu.py) ;;
    *) command=("$bundle/bin/$1_test") ;;
  esac
  # A temporary folder each, because mpiruns that start together race to make theirs.
  scratch=$(mktemp -d)
  chmod a+x "$scratch" # one test drops its privileges
  # After SIGINT, pytest still reports the failures so far.
  TMPDIR=$scratch timeout --signal=INT --kill-after=10 "$limit" "${command[@]}" </dev/null \
    &>"$logs/$1.log" || status=$?
  rm -rf "$scratch"
  case $status in
    0) verdict=passed ;;
    124) verdict="TIMED OUT" ;;
    *) verdict="FAILED ($status)" ;;
  esac
  printf '%-12s %4ds  %s\n' "$1" $((SECONDS - start)) "$verdict"
  ((status == 0)) || touch "$verdicts/$1.failed"
}

mkdir -p "$logs"
verdicts=$(mktemp -d)
trap 'rm -rf "$verdicts"' EXIT
# Steps run side by side, but these two wait for those before them. With some twenty processes on
# it, an H100 refuses new ones as "out of memory".
for step in "${steps[@]}"; do
  [[ $step != e2e && $step != python ]] || wait
  run_step "$step" >"$verdicts/$step" &
done
wait

failures=0
for step in "${steps[@]}"; do
  [[ -e $verdicts/$step.failed ]] || continue
  failures=$((failures + 1))
  echo "== $step"
  sed -E '/^\[ +(RUN|OK) +\]|^\[-+\]|^$/d' "$logs/$step.log" | tail -n 40
  grep '^\[ RUN' "$logs/$step.log" | tail -n 1 | sed 's/.*\]/The last test to start:/' || true
done

echo "== Summary (logs are in $logs)"
for step in "${steps[@]}"; do cat "$verdicts/$step"; done
((failures == 0))
