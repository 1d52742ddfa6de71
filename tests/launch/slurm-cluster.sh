#!/usr/bin/env bash
# slurm-cluster.sh FOLDER up | down | on HOST COMMAND...
#
# A real Slurm on the hosts of hosts.sh: the controller ctl, and the nodes n1 and n2.
# FOLDER holds all of its state, and munge demands that everyone may reach it. With GPUS set,
# each node has four that are only counted and handed out.
set -euo pipefail

folder=$1
export SLURM_CONF=$folder/slurm.conf

hosts() { "$(dirname "$0")/hosts.sh" "$folder" "$@"; }
on() { hosts on "$@"; }

# await SECONDS CONDITION...
await() {
  local deadline=$((SECONDS + $1))
  until "${@:2}"; do
    ((SECONDS < deadline)) || { echo "gave up waiting for: ${*:2}" >&2 && return 1; }
    sleep 0.05
  done
}

has_ended() { ! grep -qs '^State:.[^Z]' "/proc/$1/status"; }
nodes_are_idle() { [[ $(on ctl sinfo --noheader --states=idle --format=%D) == 2 ]]; }
queue_is_empty() { [[ -z $(on ctl squeue --noheader) ]]; }

configure() {
  mkdir -p "$folder"/{state,log,{spool,tmp}/{n1,n2}}
  chmod 755 "$folder"
  # A requeued job waits for its credential to expire, which by default takes two minutes.
  cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=ctl
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket=/dev/shm/munge.sock,cred_expire=5
StateSaveLocation=$folder/state
SlurmdSpoolDir=$folder/spool/%n
SlurmctldPidFile=$folder/slurmctld.pid
SlurmdPidFile=$folder/slurmd-%n.pid
SlurmctldLogFile=$folder/log/slurmctld.log
SlurmdLogFile=$folder/log/%n.log
TmpFS=$folder/tmp/%n
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
ReturnToService=2
MessageTimeout=60
SchedulerParameters=batch_sched_delay=0,sched_interval=1
GresTypes=gpu
NodeName=n[1-2] CPUs=4 ${GPUS:+Gres=gpu:mock:4}
PartitionName=main Nodes=ALL Default=YES State=UP
END
  if [[ -n ${GPUS:-} ]]; then
    printf 'Name=gpu Type=mock File=/dev/%s\n' null zero full random >"$folder/gres.conf"
  fi
}

up() {
  local host
  configure
  hosts up
  mungekey --create --keyfile="$folder/munge.key"
  # One for each host, since a daemon takes a credential only once.
  for host in ctl n1 n2; do
    on $host munged --key-file="$folder/munge.key" --socket=/dev/shm/munge.sock \
      --pid-file="$folder/munged-$host.pid" --log-file="$folder/log/munged-$host.log" \
      --seed-file="$folder/munge-$host.seed"
  done
  on ctl slurmctld -c
  on n1 slurmd -c -N n1
  on n2 slurmd -c -N n2
  await 60 nodes_are_idle
}

# Also after an `up` that failed halfway.
down() {
  local name pid
  if [[ -f $folder/slurmctld.pid ]] && on ctl scancel --partition=main; then
    await 60 queue_is_empty || true
  fi
  for name in slurmd-n1 slurmd-n2 slurmctld munged-{ctl,n1,n2}; do
    [[ -s $folder/$name.pid ]] || continue
    pid=$(<"$folder/$name.pid")
    kill "$pid" || continue
    await 10 has_ended "$pid" || kill -KILL "$pid" || true
  done
  hosts down
}

case $2 in
  up | down | on) "${@:2}" ;;
  *) echo "usage: $0 FOLDER up | down | on HOST COMMAND..." >&2 && exit 2 ;;
esac
