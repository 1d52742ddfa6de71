# shellcheck shell=bash
# What mpirun.sh and train.sbatch share. They source it.

launch=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
sluice=${SLUICE_BINARY:-${launch%/*}/build/bin/sluice}

say() { echo "sluice: $*" >&2; }

refuse() {
  echo "error: $*" >&2
  exit 2
}

[[ -x $sluice ]] || refuse "there is no program $sluice. Run make build, or set SLUICE_BINARY"

# setting KEY CONFIG [key=value ...]
# It takes the interpreter that sluice takes, because that one has PyYAML.
setting() {
  local python=${launch%/*}/.venv/bin/python
  [[ -x $python ]] || python=${PYTHON:-python3}
  "${SLUICE_PYTHON:-$python}" "$launch/setting.py" "$@"
}

# Prints openmpi, mpich (Intel MPI and MVAPICH too), or nothing if the program does not tell.
linked_mpi() {
  case $(ldd "$sluice" 2>/dev/null) in
    *libmpi.so.40*) echo openmpi ;;
    *libmpi.so.12* | *libmpich.so*) echo mpich ;;
  esac
}

# training_command CONFIG [key=value ...] sets `training` to what each rank runs.
# shellcheck disable=SC2034  # the caller reads it
training_command() {
  local nvme=${SLUICE_NVME:-${SLURM_TMPDIR:-}} own
  training=("$sluice" train "$@")
  [[ -n $nvme ]] || return 0
  own=$(setting memory.nvme_paths "$@")
  # Ahead of the user's overrides, so that one which empties the list wins too.
  [[ -n $own ]] || training=("$sluice" train "$1" "memory.nvme_paths=$nvme" "${@:2}")
}

# Sluice stops in time for this deadline, which Slurm itself exports only from version 23.02 on.
export_job_end_time() {
  local end
  end=$(SLURM_TIME_FORMAT=%s squeue --noheader --jobs="$SLURM_JOB_ID" --format=%e) || return 0
  if [[ $end =~ ^[0-9]+$ ]]; then export SLURM_JOB_END_TIME=$end; fi
}
