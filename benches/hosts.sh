#!/usr/bin/env bash
# Runs a command as the ranks of a job on hosts made of namespaces, whose links are rate-limited
# each way and lead nowhere else.
#
#   benches/hosts.sh HOSTS RANKS_PER_HOST RATE COMMAND [ARGS]
#   benches/hosts.sh 4 1 1gbit target/release/oxccl tune --check
#
# RATE may be `unlimited`. FLOW_RATE=250mbit also caps each TCP connection, as clouds do, and needs
# `nft`. ROUND_TRIP_MS=50 puts host 0 that far from the others, through the program in DELAY_LINE,
# such as target/release/oxccl-compare-delay-line.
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

# Sorts a host's connections by a hash into 1,024 classes, each of which may use FLOW_RATE.
cap_flows() {
    {
        echo "qdisc add dev eth0 root handle 1: htb"
        echo "class add dev eth0 parent 1: classid 1:1 htb rate $rate burst 32k cburst 32k quantum 16384"
        printf "class add dev eth0 parent 1:1 classid 1:%x htb rate 100kbit ceil $FLOW_RATE cburst 32k quantum 16384\n" {256..1279}
    } | tc -n "$1" -batch -
    ip netns exec "$1" nft "add table ip flows; add chain ip flows out { type filter hook output priority 0; }
        add rule ip flows out meta priority set jhash tcp sport . tcp dport mod 1024 offset $((0x10100))"
}

mount -t tmpfs none /run
ip link add switch up type bridge
limit=(root tbf rate "$rate" burst 32k latency 20ms)
for ((host = 0; host < hosts; host++)); do
    ip netns add "host$host"
    ip link add "port$host" up master switch type veth peer name eth0 netns "host$host"
    ip -n "host$host" address add "192.0.2.$((host + 1))/24" dev eth0
    ip -n "host$host" link set lo up
    ip -n "host$host" link set eth0 up
    [[ $rate == unlimited ]] && continue
    # The limiter cuts a packet larger than its burst into frames, and timing each of those takes
    # more processor time than the ranks do.
    ip -n "host$host" link set eth0 gso_max_size 16384
    tc qdisc add dev "port$host" "${limit[@]}"
    if [[ -v FLOW_RATE ]]; then
        cap_flows "host$host"
    else
        tc -n "host$host" qdisc add dev eth0 "${limit[@]}"
    fi
done

if [[ -v ROUND_TRIP_MS ]]; then
    ip link add near up type bridge
    ip link set port0 master near
    for end in near switch; do
        ip tuntap add "to-$end" mode tap
        ip link set "to-$end" up master "$end" txqueuelen 20000 mtu 65000
    done
    # Large frames, because the delay line makes two system calls for each.
    for ((host = 0; host < hosts; host++)); do
        ip link set "port$host" mtu 65000
        ip -n "host$host" link set eth0 mtu 65000
    done
    # It ends with this script, which is the first process of its PID namespace.
    "$DELAY_LINE" "$ROUND_TRIP_MS" to-near to-switch &
    until [[ $(ip link show to-switch) == *LOWER_UP* ]]; do kill -0 $! && sleep 0.01 || exit 1; done
fi

# A veth claims 10 Gbit/s whatever its limit, so a topology file says what an adapter's driver would.
export OXCCL_SOCKET_IFNAME=eth0
if [[ $rate != unlimited ]]; then
    export OXCCL_TOPO_FILE=/run/topology.xml
    megabits=$(($(tc -json qdisc show dev port0 | grep -oP '"rate":\K\d+') / 125000))
    echo "<system version='1'><cpu numaid='0'><nic><net name='eth0' speed='$megabits'/></nic></cpu></system>" >$OXCCL_TOPO_FILE
fi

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
