#!/usr/bin/env bash
# install-packages.sh build|lint|slurm|fuzz|bench
#
# Installs the Debian or Ubuntu packages that this machine lacks. It looks for programs and headers
# instead of asking dpkg, so libraries from a module system or CMAKE_PREFIX_PATH count, and where
# nothing is missing it needs neither root nor apt.
set -euo pipefail

missing=()

has_program() { command -v "$1" >/dev/null; }

has_module() { "${PYTHON:-python3}" -c "import $1" 2>/dev/null; }

has_header() {
  local prefixes
  IFS=':;' read -ra prefixes <<<"${CMAKE_PREFIX_PATH:-}"
  prefixes=("${prefixes[@]/%//include}")
  printf '#if !__has_include(<%s>)\n#error\n#endif\n' "$1" |
    "${CXX:-c++}" "${prefixes[@]/#/-I}" -E -x c++ - >/dev/null 2>&1
}

# need PACKAGE CHECK...
need() { "${@:2}" || missing+=("$1"); }

as_root() {
  if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

# has_llvm TOOL-VERSION. Their verdicts vary by version, but where apt does not offer that one, the
# system's own will do.
has_llvm() { has_program "$1" || { has_program "${1%-*}" && apt_lacks "$1"; }; }

has_python_header() {
  local folder
  folder=$("${PYTHON:-python3}" -c 'import sysconfig; print(sysconfig.get_path("include"))')
  [[ -f $folder/Python.h ]]
}

# False while apt has no package lists, as in a fresh container.
apt_lacks() {
  ! has_program apt-cache ||
    { [[ -n $(apt-cache madison bash) ]] && [[ -z $(apt-cache madison "$1") ]]; }
}

# Each clang has its own, so an older one's says nothing of one that is yet to be installed.
has_libfuzzer() {
  has_llvm clang-19 || return
  "$(command -v clang++-19 || echo clang++)" -fsanitize=fuzzer -x c++ -o /dev/null - 2>/dev/null \
    <<<'extern "C" int LLVMFuzzerTestOneInput() { return 0; }'
}

# Debian starts the daemons that it installs, unless it is told otherwise.
forbid_services() {
  local policy=/usr/sbin/policy-rc.d
  [[ ! -e $policy ]] || return 0
  trap 'rm -f /usr/sbin/policy-rc.d' EXIT
  printf '#!/bin/sh\nexit 101\n' >$policy
  chmod +x $policy
}

services=()
case ${1:-} in
  build)
    need g++ has_program "${CXX:-c++}"
    need cmake has_program cmake
    need ninja-build has_program ninja
    need pkg-config has_program pkg-config
    [[ -x .venv/bin/pip ]] || need python3-venv has_module ensurepip
    need python3-dev has_python_header
    if [[ -z ${MPICXX:-} ]]; then
      need libopenmpi-dev has_program mpicxx
      need openmpi-bin has_program "${MPIEXEC:-mpirun}"
    fi
    need libcli11-dev has_header CLI/CLI.hpp
    need libgmock-dev has_header gmock/gmock.h
    need libgtest-dev has_header gtest/gtest.h
    need libhwloc-dev has_header hwloc.h
    need libhwy-dev has_header hwy/highway.h
    need libspdlog-dev has_header spdlog/spdlog.h
    need liburing-dev has_header liburing.h
    need libxxhash-dev has_header xxhash.h
    need libyaml-cpp-dev has_header yaml-cpp/yaml.h
    need nlohmann-json3-dev has_header nlohmann/json.hpp
    # It speeds up later builds, but is no reason to ask for root.
    ((${#missing[@]} == 0)) || need ccache has_program ccache
    ;;
  lint)
    need git has_program git
    need shellcheck has_program shellcheck
    need clang-format-19 has_llvm clang-format-19
    # Earlier versions take four times as long, because they search the system's headers too.
    need clang-tidy-22 has_llvm clang-tidy-22
    ;;
  slurm)
    # Only for tests/launch, which skips without it. A real cluster's Slurm is left alone.
    if ((EUID != 0)) || ! has_program apt-get; then exit 0; fi
    need iproute2 has_program ip
    need procps has_program pkill
    if ! has_program sbatch; then
      has_program munged || services+=(munge)
      services+=(slurmctld slurmd)
      missing+=(slurm-client "${services[@]}")
      forbid_services
    fi
    ;;
  fuzz)
    need clang-19 has_llvm clang-19
    need libclang-rt-19-dev has_libfuzzer
    ;;
  bench)
    need libaio-dev has_header libaio.h
    ;;
  *)
    echo "usage: $0 build|lint|slurm|fuzz|bench" >&2
    exit 2
    ;;
esac

((${#missing[@]} > 0)) || exit 0
if ! has_program apt-get || { ((EUID != 0)) && ! has_program sudo; }; then
  echo "error: installing these missing packages takes apt and root: ${missing[*]}" >&2
  echo "Install them, or add the folders that hold them to PATH and CMAKE_PREFIX_PATH." >&2
  exit 1
fi

echo "Installing ${missing[*]}"
as_root apt-get update -qq
for i in "${!missing[@]}"; do
  if apt_lacks "${missing[i]}"; then missing[i]=${missing[i]/-[12]?/}; fi
done
as_root env DEBIAN_FRONTEND=noninteractive \
  apt-get install -qq --no-install-recommends "${missing[@]}"
if ((${#services[@]} > 0)) && has_program systemctl; then
  systemctl --quiet disable "${services[@]}" || true # so that no reboot starts them either
fi
