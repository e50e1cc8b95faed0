#!/usr/bin/env bash
# Runs a command as the ranks of a job on hosts made of namespaces, whose links are rate-limited
# each way and lead nowhere else.
#
#   benches/hosts.sh HOSTS RANKS_PER_HOST RATE COMMAND [ARGS]
#   benches/hosts.sh 4 1 1gbit target/release/oxccl tune --check
set -euo pipefail
if (($# < 4)); then
    echo "usage: $0 HOSTS RANKS_PER_HOST RATE COMMAND [ARGS]" >&2
    exit 2
fi
if [[ ! -v HAS_OWN_NAMESPACES ]]; then
    HAS_OWN_NAMESPACES=1 exec unshare --user --map-root-user --net --mount --pid --fork --kill-child --mount-proc "$0" "$@"
fi
unset HAS_OWN_NAMESPACES
hosts=$1 per_host=$2 rate=$3
shift 3
# An ordinary user's PATH may lack `ip` and `tc`.
PATH+=:/usr/sbin:/sbin

mount -t tmpfs none /run
ip link add switch up type bridge
limit=(root tbf rate "$rate" burst 32k latency 20ms)
for ((host = 0; host < hosts; host++)); do
    ip netns add "host$host"
    ip link add "port$host" up master switch type veth peer name eth0 netns "host$host"
    ip -n "host$host" address add "192.0.2.$((host + 1))/24" dev eth0
    ip -n "host$host" link set lo up
    # The limiter cuts a packet larger than its burst into frames, and timing each of those takes
    # more processor time than the ranks do.
    ip -n "host$host" link set eth0 up gso_max_size 16384
    tc qdisc add dev "port$host" "${limit[@]}"
    tc -n "host$host" qdisc add dev eth0 "${limit[@]}"
done

# A veth claims 10 Gbit/s whatever its limit, so a topology file says what an adapter's driver would.
export OXCCL_TOPO_FILE=/run/topology.xml OXCCL_SOCKET_IFNAME=eth0
megabits=$(($(tc -json qdisc show dev port0 | grep -oP '"rate":\K\d+') / 125000))
echo "<system version='1'><cpu numaid='0'><nic><net name='eth0' speed='$megabits'/></nic></cpu></system>" >$OXCCL_TOPO_FILE

export WORLD_SIZE=$((hosts * per_host)) MASTER_ADDR=192.0.2.1 MASTER_PORT=29500 OXCCL_JOB_KEY=$(od -An -N16 -tx8 /dev/urandom | tr -d " ")
ranks=()
for ((rank = 0; rank < WORLD_SIZE; rank++)); do
    name=host$((rank / per_host))
    RANK=$rank ip netns exec "$name" unshare --uts sh -c 'hostname "$0" && exec "$@"' "$name" "$@" &
    ranks+=($!)
done
for rank in "${ranks[@]}"; do
    wait "$rank"
done
