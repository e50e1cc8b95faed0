//! Ranks on two hosts, made of network namespaces that reach nothing else.

mod common;

use std::io;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use common::*;
use oxccl_bootstrap::{Job, Reach, Rendezvous, Store};

/// Ranks 0 and 1 run on host a, which resolves its own name to 127.0.1.1, and rank 2 on host b.
const TWO_HOSTS: &str = r#"
set -e
mount -t tmpfs none /run
ip netns add b
ip link add docker0 type veth peer name docker1
ip address add 172.17.0.1/16 dev docker0
ip link add wire type veth peer name wire netns b
ip address add 10.9.0.1/24 dev wire
ip -n b address add 10.9.0.2/24 dev wire
for name in lo docker0 docker1 wire; do ip link set $name up; done
for name in lo wire; do ip -n b link set $name up; done
until ip link show wire | grep -q 'state UP'; do sleep 0.05; done
echo 127.0.1.1 a > /run/hosts-a
echo 10.9.0.1 a > /run/hosts-b
mount --bind /run/hosts-a /etc/hosts
BOOTSTRAP_TEST_RANK=0 "$@" & first=$!
BOOTSTRAP_TEST_RANK=1 "$@" & second=$!
BOOTSTRAP_TEST_RANK=2 ip netns exec b sh -c 'mount --bind /run/hosts-b /etc/hosts && "$@"' sh "$@"
wait $first
wait $second
"#;

struct DirectoryStore(PathBuf);

impl Store for DirectoryStore {
    fn publish(&mut self, key: &str, value: &[u8]) -> io::Result<()> {
        std::fs::write(self.0.join("draft"), value)?;
        std::fs::rename(self.0.join("draft"), self.0.join(key))
    }

    fn fetch(&mut self, key: &str, _: Option<Duration>) -> io::Result<Vec<u8>> {
        Ok(eventually(|| std::fs::read(self.0.join(key)).ok()))
    }
}

fn run_rank(rank: u32) {
    let rendezvous =
        Rendezvous::Store { store: &mut DirectoryStore("/run".into()), reach: Reach::Network };
    for job in [Job::join(rendezvous, join_args(rank, 3)), join_at("a", 29500, join_args(rank, 3))]
    {
        let job = job.unwrap();
        let addresses = Vec::from_iter(job.ranks().iter().map(|m| m.address.to_string()));
        assert_eq!(addresses, ["10.9.0.1", "10.9.0.1", "10.9.0.2"]);
        let channel = TestChannel::open(&job, 0);
        channel.send((rank + 1) % 3, "hello");
        let first =
            std::iter::repeat_with(|| channel.next()).find(|e| *e != closed((rank + 1) % 3));
        assert_eq!(first, Some(message((rank + 2) % 3, "hello")));
    }
}

#[test]
fn ranks_advertise_addresses_that_other_hosts_reach() {
    if let Ok(rank) = std::env::var("BOOTSTRAP_TEST_RANK") {
        return run_rank(rank.parse().unwrap());
    }
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--net", "--mount", "sh", "-c", TWO_HOSTS, "sh"]);
    let output = command.arg(std::env::current_exe().unwrap()).output().unwrap();
    let said = [output.stdout, output.stderr].concat();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&said));
}
