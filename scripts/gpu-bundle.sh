#!/usr/bin/env bash
# gpu-bundle.sh BUILD
#
# Packs the programs in BUILD/bin into BUILD/gpu-bundle, for a GPU machine with no network and none
# of the -dev packages. That machine needs the same torch wheel, the same kind of MPI, hwloc, and a
# C and C++ library no older than this one's. Everything else comes along.
set -euo pipefail

root=$(dirname "$0")/..
build=${1:?usage: $0 BUILD}
bundle=$build/gpu-bundle
system='c|m|dl|rt|pthread|stdc\+\+|gcc_s|gomp|mpi|mpich|hwloc'
wheel='torch.*|c10.*|nccl|cu.*|nv.*'
provided="^(ld-linux.*|lib($system|$wheel))\\.so"

# Copies the libraries that the file $1 needs, and those that they need.
add_libraries() {
  local name path
  for name in $(objdump -p "$1" | awk '$1 == "NEEDED" { print $2 }'); do
    if [[ $name =~ $provided || -e $bundle/lib/$name ]]; then continue; fi
    path=$(ldd "$1" | awk -v name="$name" '$1 == name { print $3 }')
    strip --strip-unneeded -o "$bundle/lib/$name" "$path"
    add_libraries "$path"
  done
}

rm -rf "$bundle"
mkdir -p "$bundle"/{bin,lib,python}
# The other layers' tests use no GPU.
for program in "$build"/bin/{sluice,*_bench,{core,offload,dist,scaler,optim,kernels,engine,nn,api}_test}; do
  strip -o "$bundle/bin/${program##*/}" "$program"
  add_libraries "$program"
done
tar -C "$root/python" --exclude=__pycache__ -c sluice | tar -C "$bundle/python" -x
find "$bundle/python" -name '_engine.*.so' -exec strip --strip-unneeded {} +
cp "$root/scripts/gpu-env.sh" "$bundle/env.sh"

mib=$(du -sm "$bundle" | cut -f1)
echo "$bundle takes $mib MiB. On the GPU machine: \`make gpu-test\`, or \`. $bundle/env.sh\`."
