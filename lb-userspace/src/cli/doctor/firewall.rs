//! What the node's firewall asks of viplane, and the rules that depend on kube-proxy's.

use anyhow::Result;
use lb_common::{NatChoice, SettingsFlags};

use super::{
    finding::{Finding, Level, or_ok},
    kube_proxy,
    node::Node,
};
use crate::{
    cli::units,
    firewall::{Chain, Hook, Policies, Table, Verdict},
};

/// The chain of kube-proxy's that the portmap plugin can be told to use.
const MARK_FOR_MASQUERADE: &str = "KUBE-MARK-MASQ";

pub fn rules(node: &Node<'_>) -> Result<Vec<Finding>> {
    let fast_path_for_all = node.settings().is_some_and(|it| it.flags.has(SettingsFlags::FAST_PATH_FOR_ALL));
    let needs = Policies::read().analyse(&node.traffic, fast_path_for_all);
    let mut findings = match (node.nat()?, needs.netfilter_nat.split_first()) {
        (_, None) => vec![Finding::ok("no firewall rule, routing rule or IPsec policy needs netfilter NAT")],
        (NatChoice::Bpf, Some(_)) => {
            let failure = |cause| {
                Level::Failure.finding(
                    format!("BPF NAT does not work correctly on this node, because {cause}"),
                    "run the agent with --nat=auto or --nat=netfilter",
                )
            };
            needs.netfilter_nat.iter().map(failure).collect()
        }
        (_, Some((first, []))) => {
            vec![Finding::ok(format!("this node needs netfilter NAT, because {first}"))]
        }
        (_, Some((first, others))) => {
            let others = units::plural(others.len(), "other reason");
            vec![Finding::ok(format!("this node needs netfilter NAT, because {first} (and for {others})"))]
        }
    };
    let limits = needs.fast_path.causes();
    findings.extend(limits.map(|cause| {
        Finding::ok(format!("the fast path is disabled on the affected devices, because {cause}"))
    }));
    findings.extend(node.tables.iter().filter_map(borrowed_chain));
    if !node.traffic.knows_cluster_ips() && !node.tables.is_empty() && node.nat()? == NatChoice::Bpf {
        let message = "no Service addresses are known on this node, so firewall rules \
             that match on addresses were not checked";
        findings
            .push(Level::Warning.finding(message, "pass the cluster's Service CIDRs with --service-cidr"));
    }
    Ok(findings)
}

fn borrowed_chain(table: &Table) -> Option<Finding> {
    let borrows = |chain: &&Chain| {
        !kube_proxy::owns(table, chain)
            && chain
                .rules
                .iter()
                .any(|rule| matches!(&rule.verdict, Verdict::Jump(to) if to == MARK_FOR_MASQUERADE))
    };
    let place = place(table, table.chains.iter().find(borrows)?);
    Some(Level::Failure.finding(
        format!(
            "{place} uses {MARK_FOR_MASQUERADE}, which is one of kube-proxy's chains. After \
             kube-proxy is removed, pods with a hostPort will fail to start"
        ),
        "remove externalSetMarkChain from the portmap plugin's configuration, \
         and restart the pods that have a hostPort",
    ))
}

fn place(table: &Table, chain: &Chain) -> String {
    match table.iptables() {
        Some(program) => format!("{program} {} {}", table.name, chain.name),
        None => format!("nft {table} {}", chain.name),
    }
}

pub fn drop_policies(node: &Node<'_>) -> Result<Vec<Finding>> {
    let mark = node.masquerade_mark();
    let mut findings = Vec::new();
    for table in &node.tables {
        for base in table.chains.iter().filter(|chain| chain.blocks_by_default()) {
            let chains = table.reached_from(base, |chain| kube_proxy::owns(table, chain));
            let accepts_mark = (chains.iter().flat_map(|chain| &chain.rules))
                .any(|rule| rule.verdict == Verdict::Accept && rule.mark == mark);
            let agent_will_accept = node.maps.is_none()
                && base.drop_policy
                && table.name == "filter"
                && table.iptables().is_some()
                && !table.legacy;
            let place = place(table, base);
            match base.hook {
                Some(Hook::Forward) if accepts_mark => {}
                Some(Hook::Forward) if agent_will_accept => findings.push(Finding::ok(format!(
                    "{place} drops packets by default. In iptables and ipvs mode, the agent \
                     will add rules there that accept Service traffic"
                ))),
                Some(Hook::Forward) => findings.push(Level::Warning.finding(
                    format!(
                        "{place} drops packets by default, and viplane does not add a \
                         rule that accepts Service traffic"
                    ),
                    format!(
                        "if the CNI does not already accept Service traffic, run: {}",
                        accept_commands(table, base, mark)
                    ),
                )),
                Some(Hook::Input) => findings.push(Level::Warning.finding(
                    format!(
                        "{place} drops packets by default, and viplane does not add an accept rule to it"
                    ),
                    "add rules that accept the health-check NodePorts, and the \
                     target ports of hostNetwork backends",
                )),
                _ => {}
            }
        }
    }
    Ok(or_ok(findings, "no DROP policy needs an accept rule"))
}

/// The rules go after the CNI's, which enforce NetworkPolicy, but before a last rule that drops the rest.
fn accept_commands(table: &Table, chain: &Chain, mark: u32) -> String {
    let ends_in_drop =
        chain.rules.last().is_some_and(|rule| !rule.conditional && rule.verdict == Verdict::Block);
    let (name, count) = (&chain.name, chain.rules.len());
    let commands = match table.iptables() {
        Some(program) => {
            let place = if ends_in_drop { format!("-I {name} {count}") } else { format!("-A {name}") };
            [format!("mark --mark {mark:#x}/{mark:#x}"), "conntrack --ctstate RELATED,ESTABLISHED".into()]
                .map(|test| format!("{program} -t {} {place} -m {test} -j ACCEPT", table.name))
        }
        None => {
            let place = match ends_in_drop {
                true => format!("insert rule {table} {name} index {}", count - 1),
                false => format!("add rule {table} {name}"),
            };
            [format!("meta mark and {mark:#x} == {mark:#x}"), "ct state established,related".into()]
                .map(|test| format!("nft {place} {test} accept"))
        }
    };
    commands.join("; ")
}
