#!/usr/bin/env bash
# launch/mpirun.sh [mpirun options --] CONFIG [key=value ...]
#
# Trains with one rank for each GPU of every host, or one for each host if there are no GPUs:
#
#   launch/mpirun.sh --host a,b -- configs/bench/llama-8b.json output=/shared/run
#
# Ctrl-C, SIGTERM, SIGHUP and SIGUSR1 save and stop the run. See docs/clusters.md.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$(realpath "$0")")/common.sh"

count_gpus() {
  if [[ -v CUDA_VISIBLE_DEVICES ]]; then
    tr , '\n' <<<"$CUDA_VISIBLE_DEVICES" | grep -c '^[^-]'
  else
    nvidia-smi --list-gpus 2>/dev/null | grep -c '^GPU'
  fi
}

places_ranks() {
  local option
  for option; do
    [[ $option =~ ^--?(n|np|c|N|npernode|ppn|map-by|rankfile)(=|$) ]] && return
  done
  return 1
}

options=()
for ((i = 1; i <= $#; ++i)); do
  if [[ ${!i} == -- ]]; then
    options=("${@:1:i-1}")
    shift "$i"
    break
  fi
done
[[ ${1:--} != -* ]] || refuse "expected $0 [mpirun options --] CONFIG [key=value ...]"

[[ -z ${SLURM_JOB_ID:-} ]] || export_job_end_time
per_host=$(count_gpus) || per_host=1
if [[ $(linked_mpi) == mpich ]]; then
  places_ranks "${options[@]}" || options+=(-ppn "$per_host")
else
  places_ranks "${options[@]}" || options+=(--map-by "ppr:$per_host:node")
  # Unlike MPICH, Open MPI gives ranks on other hosts only the variables that it is told to.
  for name in $(compgen -e); do
    case $name in
      CUDA_* | HF_* | NCCL_* | PYTORCH_* | SLUICE_* | LD_LIBRARY_PATH | SLURM_JOB_END_TIME)
        options+=(-x "$name")
        ;;
    esac
  done
fi

# Once the ranks have ended the job for a lost host, mpirun still waits for that host until TCP gives
# up, which takes a quarter of an hour. This passes its messages on, and ends it after that one.
end_if_host_is_lost() {
  local line
  trap '' INT TERM HUP USR1 PIPE
  while IFS= read -r line || [[ -n $line ]]; do
    printf '%s\n' "$line" 2>/dev/null || true
    [[ $line == *error:*"its node is cut off" ]] || continue
    { timeout --signal=KILL 15 tail --pid=$$ --follow /dev/null || kill -ALRM $$; } &>/dev/null &
  done
}

training_command "$@"
# That script leaves the ranks unbound. Each takes its share of the cores, next to its GPU.
exec "$launch/../scripts/mpirun.sh" "${options[@]}" "${training[@]}" 2> >(end_if_host_is_lost >&2)
