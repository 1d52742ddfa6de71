#!/usr/bin/env bash
# lint.sh check BUILD JOBS   runs every check, and fails if any warns. BUILD must be configured.
# lint.sh format             rewrites the sources in the project's format.
set -euo pipefail
cd "$(dirname "$0")/.."

llvm() { command -v "$1" || command -v "${1%-*}"; }

# The files that match the patterns, committed or not, but not ignored or deleted.
sources() {
  git ls-files --cached --others --exclude-standard -- "$@" | while read -r file; do
    if [[ -f $file ]]; then echo "$file"; fi
  done
}

failed=()
check() {
  echo "== $1"
  "${@:2}" || failed+=("$1")
}

# Every .cc file that the build compiles, with the headers it includes. clang cannot parse CUDA 13.
tidy() {
  "$(llvm run-clang-tidy-22)" -clang-tidy-binary "$(llvm clang-tidy-22)" \
    -config-file .clang-tidy -p "$1" -j "$2" -quiet '\.(cc|cxx)$' 2>&1 |
    sed -E '/^([0-9]+ warnings? generated\.)?$/d'
}

mapfile -t cxx < <(sources '*.h' '*.cc' '*.cuh' '*.cu')
mapfile -t shell < <(sources '*.sh' .ci/run)

case ${1:-} in
  check)
    check clang-format "$(llvm clang-format-19)" --dry-run --Werror "${cxx[@]}"
    check ruff .venv/bin/ruff check --quiet .
    check ruff-format .venv/bin/ruff format --check --quiet .
    check mypy .venv/bin/mypy
    check shellcheck shellcheck "${shell[@]}"
    check layers .venv/bin/python scripts/check_layers.py
    check headers .venv/bin/python scripts/check_headers.py "$2" "$3"
    check clang-tidy tidy "$2" "$3"
    if ((${#failed[@]} > 0)); then
      echo "failed: ${failed[*]}" >&2
      exit 1
    fi
    ;;
  format)
    "$(llvm clang-format-19)" -i "${cxx[@]}"
    .venv/bin/ruff format --quiet .
    ;;
  *)
    echo "usage: $0 check BUILD JOBS | format" >&2
    exit 2
    ;;
esac
