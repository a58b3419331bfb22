//! `lbctl doctor`, on real firewalls and beside real kube-proxy.

use lb_tests::node::Lan;

use crate::common::*;
use crate::lbctl::run;
use crate::predecessor;

tests![
    the_remedy_for_a_drop_policy_satisfies_it,
    a_legacy_drop_policy_gets_its_commands.needs(&[Feature::LegacyIptables]).in_newest_vm(),
    a_chain_that_portmap_borrows_from_kube_proxy_is_a_failure,
    iptables_mode_is_fine_until_viplane_is_installed,
    nftables_mode_is_fine_until_viplane_is_installed,
    a_live_node_is_healthy_until_it_is_damaged,
];

pub const DOCTOR: &str = "doctor --service-cidr=10.96.0.0/16,fd00:96::/112";

/// The findings of one check at one level.
pub fn findings(node: &Host, command: &str, check: &str, level: &str) -> Result<Vec<Value>> {
    let outcome = run(node, &format!("{command} -o json"))?;
    let all: Vec<Value> = serde_json::from_str(&outcome.stdout).context(outcome.stderr)?;
    assert_eq!(outcome.code, i32::from(all.iter().any(|it| it["level"] == "failure")));
    assert!(all.iter().all(|it| it["level"] == "ok" || it["remedy"].is_string()), "a remedy is missing");
    Ok(all.into_iter().filter(|it| it["check"] == check && it["level"] == level).collect())
}

/// Checks that one finding of a check is at `level`, and that it has these words.
pub fn finds(node: &Host, check: &str, level: &str, words: &str) -> Result<()> {
    let found = findings(node, "doctor", check, level)?;
    let says = found.iter().any(|it| it["message"].as_str().is_some_and(|text| text.contains(words)));
    ensure!(says, "no {level} says {words:?}:\n{}", run(node, "doctor")?.stdout);
    Ok(())
}

pub fn bare_node() -> Result<Host> {
    let node = Host::machine("node", Lan::address(1))?;
    node.forward()?;
    node.ip("link set lo up\naddr add 10.1.0.1/24 dev lo")?;
    Ok(node)
}

fn follow_the_remedies(node: &Host, count: usize) -> Result<()> {
    let found = findings(node, DOCTOR, "policy", "warning")?;
    assert_eq!(found.len(), count);
    for finding in found {
        let (_, commands) =
            finding["remedy"].as_str().and_then(|it| it.split_once(": ")).context("no command")?;
        commands.split("; ").try_for_each(|command| node.exec(command).map(drop))?;
    }
    finds(node, "policy", "ok", "no DROP policy")
}

fn the_remedy_for_a_drop_policy_satisfies_it() -> Result<()> {
    let node = bare_node()?;
    node.exec("iptables -A FORWARD -j REJECT")?;
    node.nft("table inet wall { chain through { type filter hook forward priority 0; counter; reject; }; }")?;
    follow_the_remedies(&node, 2)?;
    node.exec("ip6tables -P FORWARD DROP")?;
    finds(
        &node,
        "policy",
        "ok",
        "ip6tables filter FORWARD drops packets by default. In iptables and ipvs mode",
    )
}

fn a_legacy_drop_policy_gets_its_commands() -> Result<()> {
    let node = bare_node()?;
    node.feed(
        "iptables-legacy-restore",
        "*filter\n:FORWARD DROP\n:policies -\n-A FORWARD -j policies\nCOMMIT\n",
    )?;
    follow_the_remedies(&node, 1)?;
    assert_eq!(node.exec("iptables-legacy -S FORWARD 1")?.trim(), "-A FORWARD -j policies");
    Ok(())
}

fn a_chain_that_portmap_borrows_from_kube_proxy_is_a_failure() -> Result<()> {
    let node = bare_node()?;
    let restore =
        |rules| node.feed("iptables-restore", &format!("*nat\n:KUBE-MARK-MASQ -\n{rules}\nCOMMIT\n"));
    restore(":KUBE-SEP-1 -\n-A KUBE-SEP-1 -j KUBE-MARK-MASQ")?;
    assert_eq!(run(&node, "doctor")?.code, 0);
    restore(":CNI-DN-1 -\n-A CNI-DN-1 -p tcp --dport 81 -j KUBE-MARK-MASQ")?;
    finds(&node, "firewall", "failure", "iptables nat CNI-DN-1 uses KUBE-MARK-MASQ")
}

fn iptables_mode_is_fine_until_viplane_is_installed() -> Result<()> {
    fine_until_viplane_is_installed("iptables")
}

fn nftables_mode_is_fine_until_viplane_is_installed() -> Result<()> {
    fine_until_viplane_is_installed("nftables")
}

fn fine_until_viplane_is_installed(mode: &str) -> Result<()> {
    let c = Cluster::builder().build()?;
    let elsewhere = ["--healthz-bind-address=127.0.0.1:20256", "--metrics-bind-address=127.0.0.1:20249"];
    let service = Service::new(1).with_node_port().backends(&[&c.b1]);
    let old = predecessor::start(&c, mode, &[&service], &elsewhere)?;
    finds(&c.a, "kube-proxy", "ok", &format!("in {mode} mode"))?;
    c.agent.lbctl("doctor").context(run(&c.a, "doctor")?.stdout)?;

    // The Service's address and NodePort are learned from kube-proxy's rules.
    let (vip, port) = (service.vip(Family::V6).ip(), service.node_port());
    c.a.nft(&format!(
        "table inet wall {{
            chain early {{
                type filter hook prerouting priority raw
                ip6 daddr {vip} tcp dport 80 drop
                tcp dport {port} drop
            }}
        }}"
    ))?;
    assert_eq!(findings(&c.a, "doctor --nat=bpf --node-port-range=1-2", "firewall", "failure")?.len(), 2);
    finds(&c.a, "firewall", "ok", "this node needs netfilter NAT, because rule ")?;
    c.a.nft("delete table inet wall")?;

    c.agent.start()?;
    finds(&c.a, "kube-proxy", "failure", "running at the same time as viplane")?;
    old.kill();
    finds(&c.a, "kube-proxy", "failure", &format!("{mode} rules are still installed"))?;
    old.cleanup()?;
    finds(&c.a, "kube-proxy", "ok", "no kube-proxy process or rules")
}

fn a_live_node_is_healthy_until_it_is_damaged() -> Result<()> {
    let c = Cluster::start()?;
    c.apply(Service::new(1).backends(&[&c.a1]))?;
    finds(&c.a, "viplane", "ok", "in sync")?;
    assert_eq!(run(&c.a, "doctor")?.code, 0);

    c.agent.kill();
    c.a.sysctl(&[("net/ipv6/conf/all/forwarding", "0"), ("net/netfilter/nf_conntrack_tcp_be_liberal", "0")])?;
    c.a.ip("link add unserved type veth peer name peer")?;
    finds(&c.a, "viplane", "failure", "lb-agent is not running")?;
    finds(&c.a, "viplane", "failure", "unserved")?;
    finds(&c.a, "sysctls", "failure", "net.ipv6.conf.all.forwarding is 0")?;
    finds(&c.a, "sysctls", "failure", "not set up for the fast path")
}
