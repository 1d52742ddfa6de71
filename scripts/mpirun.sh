#!/usr/bin/env bash
# mpirun for one machine, be it a container run as root or a laptop with fewer cores than ranks.
# It leaves the ranks unbound: by default Open MPI gives each one core, which starves the update.
#
# Open MPI reads these variables, under one name in version 4 and another in 5. MPICH ignores them,
# and needs none. MPIEXEC names another launcher.
set -euo pipefail

# A job in the background of another script starts with SIGINT ignored, which bash cannot undo.
[[ -z $(trap -p INT) ]] || exec env --default-signal=INT "$0" "$@"

export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
export OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe
export OMPI_MCA_hwloc_base_binding_policy=none PRTE_MCA_hwloc_default_binding_policy=none

# On Ctrl-C, SIGTERM, SIGHUP or a closed pipe, mpirun kills its ranks within seconds, long before a
# save ends. So it gets none of those. It passes SIGUSR1 on, at which a run saves and stops, and
# SIGUSR2, which ends the ranks at once. That also comes if this script is killed. SIGALRM
# ends an mpirun that is stuck.
launcher=
save_and_stop() { kill -USR1 "$launcher" 2>/dev/null || true; }
interrupt() {
  trap 'kill -USR2 "$launcher" 2>/dev/null || true; trap "kill -KILL $launcher" INT' INT
  save_and_stop
  echo "sluice: stopping as soon as the work is saved. Press Ctrl-C again to end it now" >&2 || true
}
trap interrupt INT
trap save_and_stop TERM HUP USR1
trap 'pkill -KILL --parent "$launcher" || true; kill -KILL "$launcher" || true; exit 1' ALRM
trap : PIPE

setpriv --pdeathsig USR2 env --block-signal=INT,TERM,HUP,PIPE "${MPIEXEC:-mpirun}" "$@" <&0 &
launcher=$!
# A trapped signal ends a wait early.
while kill -0 "$launcher" 2>/dev/null; do wait "$launcher" || true; done
wait "$launcher"
