#!/bin/bash
# A throwaway Slurm cluster on one machine, for the tests and for trying pyrte.
#
#   cluster.sh up | down | run COMMAND... | on HOST COMMAND...
#
# It needs root, and Debian's slurm-wlm, munge and iproute2. The hosts are "login", which has the bridge and
# slurmctld, and n1 to nN. Each has its own network, host name, process ids, /run and /dev/shm; the rest of
# the file system is shared. The first half of the nodes is on switch leaf0, the second on leaf1.
#
#   STATE        where the cluster keeps its files (default: /tmp/pyrte-cluster)
#   NODES        how many nodes (default: 4)
#   FEATURES     each node's features, separated by spaces (default: cu0 for the first half, cu1 for the second)
#   CPU_SPEC, TASK_PLUGIN, MPI_DEFAULT, EXTRA_CONF    for slurm.conf
#   GRES         the lines of gres.conf
set -euo pipefail
SELF=$(readlink -f "$0")
export STATE=${STATE:-/tmp/pyrte-cluster}
export SLURM_CONF=$STATE/slurm.conf
export PATH=$PATH:/usr/sbin:/sbin
NODES=${NODES:-4}
NET=10.77.0

# A host's init process. Its start time is checked, so that a recycled pid is never used.
pid_of() {
    local pid started
    [ -f "$STATE/$1/init.pid" ] && read -r pid started < "$STATE/$1/init.pid" &&
        [ "$(cut -d' ' -f22 "/proc/$pid/stat" 2>/dev/null)" = "$started" ] && echo "$pid"
}

on() {
    local pid
    pid=$(pid_of "$1") || { echo "host $1 is not up" >&2; return 1; }
    shift
    # shellcheck disable=SC2016
    nsenter -t "$pid" -n -u -i -p -m -- sh -c 'cd "$0" && exec "$@"' "$PWD" "$@"
}

# Process 1 of a host.
init() {
    local folder=$STATE/$1 stat
    read -r -a stat < /proc/self/stat  # still the outer /proc, which gives the outer pid
    mount -t proc proc /proc
    hostname "$1"
    ip link set lo up
    mount -t tmpfs tmpfs /run
    mount -t tmpfs tmpfs /dev/shm
    mount -t sysfs sysfs /sys  # this host's interfaces; it also hides the machine's cgroups
    mount --bind "$STATE/hosts" /etc/hosts
    mount --bind "$STATE/resolv.conf" /etc/resolv.conf
    mkdir /run/munge
    munged -F -f --key-file="$STATE/munge.key" --seed-file="$folder/seed" --pid-file=/run/munge/pid \
        > "$folder/munged.log" 2>&1 &
    until [ -S /run/munge/munge.socket.2 ]; do sleep 0.02; done
    echo "${stat[0]} ${stat[21]}" > "$folder/init.tmp"
    mv "$folder/init.tmp" "$folder/init.pid"
    sleep infinity &
    wait  # bash reaps the orphans meanwhile
}

wait_for() {
    local end=$((SECONDS + 30))
    until "$@" > /dev/null 2>&1; do
        [ $SECONDS -lt $end ] || { echo "timed out: $* (logs: $STATE)" >&2; return 1; }
        sleep 0.05
    done
}

all_idle() { [ "$(on login sinfo -h -N -o %t | grep -cx idle)" = "$NODES" ]; }

configure() {
    local half=$((NODES / 2)) i features cgroup=disabled
    read -r -a features <<< "${FEATURES:-}"
    (umask 077; head -c 128 /dev/urandom > "$STATE/munge.key")
    printf '127.0.0.1 localhost\n%s.254 login\n' $NET > "$STATE/hosts"
    echo "nameserver 127.0.0.1" > "$STATE/resolv.conf"
    cat > "$SLURM_CONF" <<END
ClusterName=pyrte
SlurmctldHost=login
SlurmUser=root
StateSaveLocation=$STATE/ctld
SlurmdSpoolDir=$STATE/%n/spool
SlurmctldLogFile=$STATE/login/slurmctld.log
SlurmdLogFile=$STATE/%n/slurmd.log
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/pgid
TaskPlugin=${TASK_PLUGIN:-task/none}
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,bf_interval=1
TopologyPlugin=topology/tree
MpiDefault=${MPI_DEFAULT:-none}
ReturnToService=2
KillWait=2
END
    for i in $(seq "$NODES"); do
        echo "$NET.$i n$i" >> "$STATE/hosts"
        echo "NodeName=n$i ${CPU_SPEC:-Sockets=2 CoresPerSocket=4 ThreadsPerCore=1} RealMemory=1000" \
            "Features=${features[i - 1]:-cu$((i > half))}" >> "$SLURM_CONF"
    done
    printf 'PartitionName=all Nodes=ALL Default=YES State=UP\n%s\n' "${EXTRA_CONF:-}" >> "$SLURM_CONF"
    cat > "$STATE/topology.conf" <<END
SwitchName=leaf0 Nodes=n[1-$half]
SwitchName=leaf1 Nodes=n[$((half + 1))-$NODES]
SwitchName=spine Switches=leaf[0-1]
END
    [ -z "${GRES:-}" ] || echo "$GRES" > "$STATE/gres.conf"
    case $(slurmd -V) in *\ 2[0-3].*) cgroup=cgroup/v1 ;; esac  # older versions lack "disabled"; none is mounted
    echo "CgroupPlugin=$cgroup" > "$STATE/cgroup.conf"
}

up() {
    local i host
    if pid_of login > /dev/null; then echo "already up" >&2; return 1; fi
    [ ! -e "$STATE" ] || [ -f "$STATE/munge.key" ] || { echo "$STATE is not a cluster's state" >&2; return 1; }
    rm -rf "$STATE"
    mkdir -p "$STATE/ctld"
    configure
    trap down EXIT  # a failed start leaves nothing running
    for host in login $(seq -f n%g "$NODES"); do
        mkdir -p "$STATE/$host/spool"
        setsid -f unshare -n -u -i -p -m -f --kill-child "$SELF" _init "$host" < /dev/null > "$STATE/$host/init.log" 2>&1
    done
    for host in login $(seq -f n%g "$NODES"); do wait_for pid_of "$host"; done
    on login sh -ec "ip link add br0 type bridge; ip addr add $NET.254/24 dev br0; ip link set br0 up"
    for i in $(seq "$NODES"); do
        nsenter -t "$(pid_of login)" -n sh -ec "
            ip link add v$i type veth peer name eth0 netns $(pid_of "n$i")
            ip link set v$i master br0 up"
        on "n$i" sh -ec "ip addr add $NET.$i/24 dev eth0; ip link set eth0 up"
    done
    on login slurmctld -c
    wait_for on login scontrol ping
    for i in $(seq "$NODES"); do on "n$i" slurmd -c; done
    wait_for all_idle
    trap - EXIT
}

# The end of a host's init ends all of its processes, and its namespaces and links go with them.
down() {
    local file pid pids=()
    for file in "$STATE"/*/init.pid; do
        pid=$(pid_of "$(basename "$(dirname "$file")")") && kill -KILL "$pid" && pids+=("$pid")
        rm -f "$file"
    done
    for pid in "${pids[@]}"; do wait_for test ! -e "/proc/$pid"; done
}

case ${1:-} in
    up | down) "$1" ;;
    run) shift; on login "$@" ;;
    on) shift; on "$@" ;;
    _init) init "$2" ;;
    *) echo "usage: $0 up | down | run COMMAND... | on HOST COMMAND..." >&2; exit 2 ;;
esac
