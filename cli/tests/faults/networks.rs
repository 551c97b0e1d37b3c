//! Two hosts, which are namespaces, with a bad network between them.
//!
//! The launcher has the link `cable` to itself, and the ranks have `data`.

use std::process::Command;
use std::time::{Duration, Instant};

use libtest_mimic::Trial;
use tagweave::{Rank, Result, Session, Tag};

use crate::support::Job;
use crate::{Role, assert_lost, finish, finished, script, setting};

pub const ROLES: &[Role] = &[("cut", cut), ("firewalled", firewalled)];

const CLUSTER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/launchers/cluster");
const AGENT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/launchers/agent");

const IPV4: &str = "ip address add 10.78.0.1/24 dev data
    ip -n beta address add 10.78.0.2/24 dev data";

const PROVIDERS: [&str; 3] = ["shm,tcp", "ucx", "ofi"];

pub fn tests() -> Vec<Trial> {
    tests![
        a_host_that_vanishes_in_mid_transfer_is_named_and_touches_nothing_when_it_is_back,
        a_rank_ends_rather_than_return_a_buffer_that_is_held,
        a_cut_link_is_found_though_the_host_answers_on_another,
        a_stopped_rank_on_another_host_is_not_dead,
        a_death_on_another_host_is_found_without_the_launcher,
        a_firewall_against_the_probes_is_not_taken_for_a_death,
        a_firewall_before_one_host_is_not_taken_for_a_death,
        an_interface_that_leads_nowhere_fails_a_send_on_ofi,
        five_percent_of_packets_may_be_lost,
        a_bridge_with_one_address_on_every_host_is_passed_over,
        hosts_may_have_only_ipv6,
        when_no_address_works_the_error_lists_them,
    ]
}

/// One rank on each host, after `preparation`. Neither can see the other's process.
fn two_hosts(preparation: &str, options: &str, role: &str) -> Job {
    let text = format!(
        r#"both() {{ "$@"; ip netns exec beta "$@"; }}
        ip link add data type veth peer name data netns beta
        both ip link set data up
        {preparation}
        mpirun --host ${{HOSTS:-alpha,beta}} --bind-to none --mca plm_rsh_agent "$AGENT" \
            --mca oob_tcp_if_include cable {options} \
            unshare --pid --fork --mount-proc sh -c '"$RANK" || $AFTER_FAILURE'"#
    );
    script(&[CLUSTER], &text, role)
        .env("AGENT", AGENT)
        .env("AFTER_FAILURE", "false")
        .env("TAGWEAVE_MCA_pml_tcp_if_exclude", "cable")
        .env("TAGWEAVE_MCA_pml_base_verbose", "1")
        .env("UCX_TLS", "tcp,self")
        .env("UCX_NET_DEVICES", "data")
        .env("FI_TCP_IFACE", "data")
}

fn impatient(provider: &str, options: &str, role: &str) -> Job {
    two_hosts(IPV4, options, role)
        .env("TAGWEAVE_MCA_pml", provider)
        .env("TAGWEAVE_MCA_pml_base_host_timeout", "1")
}

fn a_host_that_vanishes_in_mid_transfer_is_named_and_touches_nothing_when_it_is_back() {
    let cut = |provider| impatient(provider, "", "cut").env("WATCH_SECONDS", "5");
    let in_fragments = cut("ucx").env("UCX_RNDV_THRESH", "inf");
    let jobs = PROVIDERS.map(cut).into_iter().chain([in_fragments]);
    for job in jobs.map(Job::start).collect::<Vec<_>>() {
        finished(job.exits(0), 2);
    }
}

/// Without error handling, UCX cannot close an endpoint.
fn a_rank_ends_rather_than_return_a_buffer_that_is_held() {
    let mut job = impatient("ucx", "", "cut").env("TAGWEAVE_MCA_pml_ucx_error_handling", "false");
    assert!(!job.wait().success());
    job.says("`ucx` cannot take back the buffer");
}

/// The ranks prefer `data`, since only there do they share a subnet.
fn a_cut_link_is_found_though_the_host_answers_on_another() {
    let detour = "ip address add 10.79.1.1/32 dev cable; ip route add 10.79.2.1 dev cable
        ip -n beta address add 10.79.2.1/32 dev cable; ip -n beta route add 10.79.1.1 dev cable";
    let job = two_hosts(&format!("{IPV4}\n{detour}"), "", "cut")
        .env("TAGWEAVE_MCA_pml_tcp_if_exclude", "10.77.0.0/24")
        .env("TAGWEAVE_MCA_pml_base_host_timeout", "1");
    finished(job.exits(0), 2);
}

fn a_stopped_rank_on_another_host_is_not_dead() {
    for job in PROVIDERS.map(|provider| impatient(provider, "", "stopped").start()) {
        finished(job.exits(0), 2);
    }
}

fn a_death_on_another_host_is_found_without_the_launcher() {
    for provider in PROVIDERS {
        let mut job =
            impatient(provider, "--enable-recovery", "last-words").env("AFTER_FAILURE", "true");
        job.wait();
        finished(job, 1);
    }
}

/// UCX does not use the range of ports, as a fabric that is not TCP would not.
fn a_firewall_against_the_probes_is_not_taken_for_a_death() {
    let job = two_hosts(&dropping("tcp dport 20000-20009"), "", "stopped")
        .env("TAGWEAVE_MCA_pml", "ucx")
        .env("TAGWEAVE_MCA_pml_tcp_port_min", "20000")
        .env("TAGWEAVE_MCA_pml_base_host_timeout", "1");
    finished(job.exits(0), 2);
}

/// Rank 0 hears from the probes of `beta`, and never from those of `gamma`.
fn a_firewall_before_one_host_is_not_taken_for_a_death() {
    let gamma = r#"ip netns add gamma; ip -n gamma link set lo up
        echo '10.77.1.2 gamma' >>/run/hosts
        echo 1 >/proc/sys/net/ipv4/ip_forward
        join() {
            ip link add $1-spur type veth peer name $1 netns gamma
            ip address add $2.1/24 dev $1-spur; ip link set $1-spur up
            ip -n gamma address add $2.2/24 dev $1; ip -n gamma link set $1 up
        }
        join cable 10.77.1; join data 10.78.1
        ip -n gamma route add 10.77.0.0/24 via 10.77.1.1; ip -n gamma route add default via 10.78.1.1
        ip -n beta route add 10.77.1.0/24 via 10.77.0.1; ip -n beta route add default via 10.78.0.1
        ip netns exec gamma nft 'add table inet test
        add chain inet test in { type filter hook input priority 0; }
        add rule inet test in tcp dport 20000-20009 drop'"#;
    let job = two_hosts(&format!("{IPV4}\n{gamma}"), "", "firewalled")
        .env("HOSTS", "alpha,beta,gamma")
        .env("TAGWEAVE_MCA_pml", "ofi")
        .env("TAGWEAVE_MCA_pml_tcp_port_min", "20000")
        .env("TAGWEAVE_MCA_pml_base_host_timeout", "1");
    finished(job.exits(0), 3);
}

/// The probes get through on `data`, so both hosts are known to be alive.
fn an_interface_that_leads_nowhere_fails_a_send_on_ofi() {
    let island = "both ip link add island type veth peer name shore
        both ip link set island up; both ip link set shore up
        ip address add 10.80.0.1/24 dev island; ip -n beta address add 10.80.0.2/24 dev island";
    let job = two_hosts(&format!("{IPV4}\n{island}"), "", "traffic")
        .env("TAGWEAVE_MCA_pml", "ofi")
        .env("TAGWEAVE_MCA_pml_base_host_timeout", "1")
        .env("FI_TCP_IFACE", "island");
    job.exits(1).says("cannot be reached by libfabric at 10.80.0.").says("FI_TCP_IFACE");
}

/// Prepares a network on which both hosts drop the packets that `rule` picks.
fn dropping(rule: &str) -> String {
    format!(
        "{IPV4}
        both nft 'add table inet test
        add chain inet test in {{ type filter hook input priority 0; }}
        add rule inet test in iifname data {rule} drop'"
    )
}

fn five_percent_of_packets_may_be_lost() {
    finished(two_hosts(&dropping("numgen inc mod 20 0"), "", "traffic").exits(0), 2);
}

fn a_bridge_with_one_address_on_every_host_is_passed_over() {
    let docker = "both ip link add docker0 type veth peer name inside
        both ip address add 172.17.0.1/16 dev docker0
        both ip link set inside up; both ip link set docker0 up";
    let job = two_hosts(&format!("{docker}\n{IPV4}"), "", "traffic").exits(0);
    assert!(!finished(job, 2).says("at 10.78.0.").stderr().contains("172.17.0.1"));
}

fn hosts_may_have_only_ipv6() {
    let ipv6 = "ip address add fd78::1/64 dev data nodad
        ip -n beta address add fd78::2/64 dev data nodad";
    finished(two_hosts(ipv6, "", "traffic").exits(0), 2).says("at fd78::");
}

fn when_no_address_works_the_error_lists_them() {
    let apart = "ip address add 10.78.1.1/24 dev data
        ip -n beta address add 10.78.2.1/24 dev data";
    two_hosts(apart, "", "traffic").exits(1).says("cannot be reached over TCP; tried 10.78.");
}

/// Rank 0 sends without end, and has the link taken down meanwhile. Then it brings the link back.
fn cut() -> Result<()> {
    const CANARY: u8 = 0xc5;
    let set_link = |state| Command::new("ip").args(["link", "set", "data", state]).spawn().unwrap();
    let world = Session::open()?.world()?;
    let mut bytes = vec![7u8; 8 << 20];
    world.barrier()?;
    if world.rank() == Rank(0) {
        world.send_synchronous(&bytes, Rank(1), Tag(0))?;
        let mut cutter = set_link("down");
        assert_lost((0..).try_for_each(|_| world.send(&bytes, Rank(1), Tag(0))), 1);
        assert!(cutter.wait().unwrap().success());
    } else {
        let receive = |_| world.receive(&mut bytes, Rank(0), Tag(0)).map(drop);
        assert_lost((0..).try_for_each(receive), 0);
    }
    bytes.fill(CANARY);
    let (failed, watch) = (Instant::now(), Duration::from_secs(setting("WATCH_SECONDS", 0)));
    let mut is_down = world.rank() == Rank(0);
    while failed.elapsed() < watch {
        // By now the other rank has given up too.
        if failed.elapsed() > watch / 3 && std::mem::take(&mut is_down) {
            assert!(set_link("up").wait().unwrap().success());
        }
        world.try_probe(world.rank(), Tag(1))?;
        std::thread::sleep(Duration::from_millis(1));
    }
    assert!(bytes.iter().all(|byte| *byte == CANARY), "the buffer was written after its receive");
    drop(world);
    finish()
}

/// The last rank keeps the others waiting for several host timeouts.
fn firewalled() -> Result<()> {
    let world = Session::open()?.world()?;
    world.barrier()?;
    if world.rank() == Rank(2) {
        std::thread::sleep(Duration::from_secs(4));
    }
    world.barrier()?;
    finish()
}
