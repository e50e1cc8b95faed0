"""Which network a group's ranks meet on, between hosts made of namespaces."""

import os
import subprocess
import sys

import pytest
from torch_ranks import PATIENCE

ISOLATED = ["unshare", "--map-root-user", "--net", "--mount"]

# Like a virtual machine's NAT interface, eth0 comes first, has the same address on both hosts, and
# leads nowhere.
TWO_HOSTS = """
mount -t tmpfs none /run
for host in 1 2; do
    ip netns add host$host
    ip -n host$host link add eth0 type veth peer name nowhere
    ip -n host$host address add 10.0.2.15/24 dev eth0
done
ip link add eth1 netns host1 type veth peer name eth1 netns host2
for host in 1 2; do
    ip -n host$host address add 10.1.0.$host/24 dev eth1
    for name in lo eth0 nowhere eth1; do ip -n host$host link set $name up; done
done
until ip -n host1 link show eth1 | grep -q 'state UP'; do sleep 0.05; done
until ip -n host2 link show eth1 | grep -q 'state UP'; do sleep 0.05; done
RANK=1 ip netns exec host2 "$@" &
RANK=0 ip netns exec host1 "$@"
wait $!
"""

PROGRAM = """
import datetime, os, sys, torch, torch.distributed as dist
try:
    dist.init_process_group(
        "oxccl", sys.argv[1], datetime.timedelta(seconds=30), 2, int(os.environ["RANK"])
    )
    dist.all_reduce(tensor := torch.ones(1 << 18))
    os.write(1, f"sum {tensor[-1]}\\n".encode())
    dist.destroy_process_group()
except RuntimeError as error:
    os.write(1, f"{error}\\n".encode())
"""


def run_on_hosts(init_method, **variables):
    if subprocess.run([*ISOLATED, "ip", "link", "set", "lo", "up"], check=False).returncode:
        pytest.skip("it needs user namespaces and ip")
    kept = {name: value for name, value in os.environ.items() if "SOCKET_IFNAME" not in name}
    environment = kept | {"OXCCL_JOB_KEY": "a key for the two hosts"} | variables
    command = [*ISOLATED, "sh", "-ec", TWO_HOSTS, "sh", sys.executable, "-c", PROGRAM, init_method]
    return subprocess.check_output(command, env=environment, text=True, timeout=2 * PATIENCE)


def test_ranks_meet_on_the_network_of_the_store():
    assert run_on_hosts("tcp://10.1.0.1:29500") == "sum 2.0\n" * 2


def test_a_false_count_of_local_ranks_does_not_keep_the_job_on_loopback():
    assert run_on_hosts("tcp://10.1.0.1:29500", LOCAL_WORLD_SIZE="2") == "sum 2.0\n" * 2


def test_gloos_interface_is_heeded(tmp_path):
    output = run_on_hosts(f"file://{tmp_path}/store", GLOO_SOCKET_IFNAME="eth1")
    assert output == "sum 2.0\n" * 2


def test_an_interface_that_is_missing_is_named_under_gloos_name(tmp_path):
    output = run_on_hosts(f"file://{tmp_path}/store", GLOO_SOCKET_IFNAME="eth")
    assert output.count("GLOO_SOCKET_IFNAME='eth' names no interface") == 2
