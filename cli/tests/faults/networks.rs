//! Two hosts, which are namespaces, with a bad network between them.
//!
//! The launcher has the link `cable` to itself, and the ranks have `data`.

use std::process::Command;

use libtest_mimic::Trial;
use tagweave::{Rank, Result, Session, Tag};

use crate::support::Job;
use crate::{Role, assert_lost, finish, finished, script};

pub const ROLES: &[Role] = &[("cut", cut)];

const CLUSTER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/launchers/cluster");
const AGENT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/launchers/agent");

const IPV4: &str = "ip address add 10.78.0.1/24 dev data
    ip -n beta address add 10.78.0.2/24 dev data";

const PROVIDERS: [&str; 3] = ["shm,tcp", "ucx", "ofi"];

pub fn tests() -> Vec<Trial> {
    tests![
        a_host_that_vanishes_in_mid_transfer_is_named,
        a_cut_link_is_found_though_the_host_answers_on_another,
        a_stopped_rank_on_another_host_is_not_dead,
        a_death_on_another_host_is_found_without_the_launcher,
        a_firewall_against_the_probes_is_not_taken_for_a_death,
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
        mpirun --host alpha,beta --bind-to none --mca plm_rsh_agent "$AGENT" \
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

fn a_host_that_vanishes_in_mid_transfer_is_named() {
    for job in PROVIDERS.map(|provider| impatient(provider, "", "cut").start()) {
        finished(job.exits(0), 2);
    }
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

/// Rank 0 sends without end, and has the link taken down meanwhile.
fn cut() -> Result<()> {
    let world = Session::open()?.world()?;
    let mut bytes = vec![7u8; 8 << 20];
    world.barrier()?;
    if world.rank() == Rank(0) {
        world.send_synchronous(&bytes, Rank(1), Tag(0))?;
        let mut cutter = Command::new("ip").args(["link", "set", "data", "down"]).spawn().unwrap();
        assert_lost((0..).try_for_each(|_| world.send(&bytes, Rank(1), Tag(0))), 1);
        assert!(cutter.wait().unwrap().success());
    } else {
        let receive = |_| world.receive(&mut bytes, Rank(0), Tag(0)).map(drop);
        assert_lost((0..).try_for_each(receive), 0);
    }
    drop(world);
    finish()
}
