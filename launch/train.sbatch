#!/usr/bin/env bash
# sbatch --nodes=N [--gpus-per-node=G] [--time=T] launch/train.sbatch CONFIG [key=value ...]
#
# Trains with one rank for each GPU. Before the time limit, or on `scancel --signal=USR1 JOB`, the
# run saves, goes back into the queue, and resumes. See docs/clusters.md.
#
#SBATCH --job-name=sluice
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

if [[ -z ${SLURM_JOB_ID:-} || $# == 0 ]]; then
  echo "error: expected sbatch [options] launch/train.sbatch CONFIG [key=value ...]" >&2
  exit 2
fi

# Slurm runs a copy of this file, but knows where the original is. Some versions add its arguments.
if [[ -z ${SLUICE_HOME:-} ]]; then
  submitted=$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%o)
  SLUICE_HOME=$(dirname "${submitted%" $*"}")/..
fi
if [[ ! -f $SLUICE_HOME/launch/common.sh ]]; then
  echo "error: $SLUICE_HOME is not a checkout of Sluice. Set SLUICE_HOME to one" >&2
  exit 2
fi
# shellcheck source=launch/common.sh
source "$SLUICE_HOME/launch/common.sh"

# From a list such as "72(x2),36".
fewest_cpus() { tr , '\n' <<<"$SLURM_JOB_CPUS_PER_NODE" | sed 's/(.*//' | sort -n | sed -n 1p; }

newest_checkpoint() {
  find "$output/checkpoints" -maxdepth 1 -regex '.*/step-[0-9]+' -printf '%f\n' 2>/dev/null |
    sort -V | tail -n 1 || true
}

# DPO's reference pass, which comes before the first step, may take several jobs.
saved_work() {
  newest_checkpoint
  find "$output/reference" -type f -printf '%f %T@\n' 2>/dev/null | sort || true
}

# The first rank to exit with 75 makes srun kill the others, so its status may be theirs instead.
stopped_in_order() { grep -qs '^  "status": "stopped"' "$output/summary.json"; }

# An exclusive job holds all of a node's GPUs, but its steps get only those that it asked for.
gpus_of_a_step() {
  # shellcheck disable=SC2016
  srun --mpi=none --ntasks="$nodes" --ntasks-per-node=1 sh -c 'echo "${SLURM_GPUS_ON_NODE:-0}"' |
    sort -n | sed -n 1p
}

nodes=$SLURM_JOB_NUM_NODES
gpus=${SLURM_GPUS_ON_NODE:-0}
options=()
if [[ -n ${SLURM_GPUS_PER_TASK:-} || ${SLURM_TRES_PER_TASK:-} == *gpu* ]]; then
  # --gpus-per-task, as old and new versions pass it on.
  # It would hide each rank's neighbours' GPUs, and NCCL needs to see them to use the links.
  unset SLURM_GPUS_PER_TASK SLURM_TRES_PER_TASK SLURM_TRES_BIND SLURM_GPU_BIND
  options+=(--gpus-per-node="$gpus")
elif ((gpus > 0)); then
  asked=$(gpus_of_a_step)
  if ((asked > 0)); then gpus=$asked; else options+=(--gpus-per-node="$gpus"); fi
fi
ranks=${SLURM_NTASKS:-$((nodes * ${SLURM_NTASKS_PER_NODE:-$((gpus > 0 ? gpus : 1))}))}
per_node=$(((ranks + nodes - 1) / nodes))
share=$(($(fewest_cpus) / per_node))
options+=(
  --ntasks="$ranks" --ntasks-per-node="$per_node"
  --cpus-per-task="${SLURM_CPUS_PER_TASK:-$((share > 0 ? share : 1))}"
  --distribution=block # a node's ranks are consecutive, as a mesh needs
  --cpu-bind=none      # each takes its share of the cores itself, next to its GPU
  --kill-on-bad-exit=1
)
if [[ -z ${SLURM_MPI_TYPE:-} ]]; then
  case $(linked_mpi) in
    openmpi) options+=(--mpi=pmix) ;;
    mpich) options+=(--mpi=pmi2) ;;
  esac
fi

export_job_end_time
training_command "$@"
output=$(setting output "$@")
[[ $output != -* ]] || output=./$output # or find and grep would take it for an option
at_start=$(saved_work)

say "srun ${options[*]}"
srun "${options[@]}" "${training[@]}" &
step=$!
# Signals reach the ranks directly, unless they are sent to this shell alone. After a SIGTERM the
# job is being cancelled or preempted: the save may finish, but the rest is for Slurm to decide.
terminated=false
trap 'kill -USR1 "$step" 2>/dev/null || true' USR1
trap 'terminated=true' TERM
# A trapped signal ends a wait early.
while kill -0 "$step" 2>/dev/null; do wait "$step" || true; done
wait "$step" && exit
status=$?

if [[ $(saved_work) == "$at_start" ]]; then
  say "not requeued: this job saved no new checkpoint, and the next would do no better"
elif stopped_in_order && ! $terminated; then
  say "requeueing, to go on from $output/checkpoints/$(newest_checkpoint)"
  scontrol requeue "$SLURM_JOB_ID"
  status=75
fi
exit "$status"
