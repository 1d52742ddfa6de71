#!/usr/bin/env bash
# hosts.sh FOLDER up | down | on HOST COMMAND... | ssh [OPTION...] HOST LINE...
#
# The hosts ctl, n1 and n2 on this machine, each in network, mount and host-name namespaces of its
# own, with no link to the machine's network. It takes root. Their switch is on ctl, where v1 and v2
# lead to the other two. `ssh` stands in for the program of that name.
set -euo pipefail

folder=$1

on() { nsenter --target "$(<"$folder/$1.pid")" --net --uts --mount --wd="$PWD" "${@:2}"; }
ssh() {
  while [[ $1 == -* ]]; do shift; done
  on "$1" sh -c "${*:2}"
}

up() {
  local host i
  printf '%s\n' '127.0.0.1 localhost' '10.77.0.10 ctl' '10.77.0.1 n1' '10.77.0.2 n2' >"$folder/hosts"
  unshare --net --uts --mount true
  for host in ctl n1 n2; do
    setsid unshare --net --uts --mount sleep infinity </dev/null &>/dev/null &
    until [[ $(<"/proc/$!/comm") == sleep ]]; do sleep 0.01; done
    echo $! >"$folder/$host.pid" # only now, when its namespaces are its own
    on $host hostname $host
    on $host ip link set lo up
    on $host mount --bind "$folder/hosts" /etc/hosts
    on $host mount -t tmpfs shm /dev/shm
  done
  on ctl ip link add br0 type bridge
  on ctl ip address add 10.77.0.10/24 dev br0
  on ctl ip link set br0 up
  for i in 1 2; do
    on ctl ip link add v$i type veth peer name eth0 netns "$(<"$folder/n$i.pid")"
    on ctl ip link set v$i master br0 up
    on n$i ip link set eth0 addrgenmode none
    on n$i ip address add 10.77.0.$i/24 dev eth0
    on n$i ip link set eth0 up
  done
}

# Ends all that runs on them, also after an `up` that failed halfway.
down() {
  local host
  for host in n1 n2 ctl; do
    if [[ -s $folder/$host.pid && $(on $host hostname) == "$host" ]]; then
      pkill -KILL --ns "$(<"$folder/$host.pid")" --nslist uts || true
    fi
  done
}

case $2 in
  up | down | on | ssh) "${@:2}" ;;
  *) echo "usage: $0 FOLDER up | down | on HOST COMMAND... | ssh HOST LINE..." >&2 && exit 2 ;;
esac
