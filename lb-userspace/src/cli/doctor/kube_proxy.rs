//! kube-proxy on this node: running, or gone but for what it left.

use anyhow::Result;
use lb_common::Handover;

use super::{
    finding::{Finding, Level, or_ok},
    node::Node,
};
use crate::{
    cli::units,
    firewall::{
        Chain, Table,
        owners::{self, KUBE_PROXY_TABLE},
    },
    host::inspect,
    kube_proxy::IpvsMode,
};

pub fn owns(table: &Table, chain: &Chain) -> bool {
    owners::is_proxy_table(&table.name) || owners::is_kube_proxy_chain(&chain.name)
}

pub fn leftovers(node: &Node<'_>) -> Result<Vec<Finding>> {
    let handover = node.handover()?;
    if handover == Handover::ToKubeProxy {
        return Ok(vec![Finding::ok(
            "this node is going back to kube-proxy, so leave kube-proxy's rules in place",
        )]);
    }
    let has = |name| node.tables.iter().any(|table| table.chain(name).is_some());
    let mode = match () {
        () if node.tables.iter().any(|table| table.name == KUBE_PROXY_TABLE) => Some("nftables"),
        () if has("KUBE-NODEPORTS") => Some("iptables"),
        () if has("KUBE-NODE-PORT") || node.ipvs.is_some() => Some("IPVS"),
        () => None,
    };
    let process = inspect::processes_named("kube-proxy").pop_first();
    let mut findings = Vec::new();
    match (node.maps.is_some(), process, mode) {
        (false, _, Some(mode)) => {
            findings.push(Finding::ok(format!("kube-proxy serves this node in {mode} mode")))
        }
        (false, Some(_), None) => findings.push(Finding::ok("kube-proxy is running")),
        (true, Some(id), _) => findings.push(Level::Failure.finding(
            format!("kube-proxy is running at the same time as viplane (PID {id})"),
            "exclude this node from the kube-proxy DaemonSet. `kubeadm upgrade` \
             reinstalls kube-proxy as long as its ConfigMap exists",
        )),
        (true, None, Some(mode)) if handover == Handover::FromKubeProxy && node.ipvs.is_none() => findings
            .push(Level::Warning.finding(
                format!("some of kube-proxy's {mode} rules are still installed"),
                "wait for the agent to remove them. It does so when kube-proxy has stopped and every Service \
                 is served. It keeps a chain that the node's other rules need",
            )),
        (true, None, Some("IPVS")) => findings.push(ipvs_leftovers(node.ipvs.as_ref())),
        (true, None, Some(mode)) => findings.push(Level::Failure.finding(
            format!(
                "kube-proxy's {mode} rules are still installed. They send the node's own \
                 connections to an outdated list of backends"
            ),
            "make sure that kube-proxy no longer runs on this node. Then run \
             `kube-proxy --cleanup` on the node, or reboot it",
        )),
        (_, None, None) => {}
    }
    Ok(or_ok(findings, "no kube-proxy process or rules were found"))
}

fn ipvs_leftovers(ipvs: Option<&IpvsMode>) -> Finding {
    match ipvs {
        Some(ipvs) => Level::Warning.finding(
            format!(
                "the device kube-ipvs0 still exists, and IPVS still has {}",
                units::plural(ipvs.virtual_servers.len(), "virtual server")
            ),
            "wait for the agent to remove each virtual server after its connections have \
             closed. If their number grows, kube-proxy is running again",
        ),
        None => Level::Warning.finding(
            "the chains and ipsets of kube-proxy's IPVS mode still exist. They \
             prevent SNATed flows from using the fast path",
            "reboot the node, or run `kube-proxy --cleanup` on it. That command also \
             deletes the IPVS services of other software",
        ),
    }
}

/// IPVS mode holds every Service address, so the node answers ARP for those that lie in its subnets.
pub fn arp(node: &Node<'_>) -> Result<Vec<Finding>> {
    let addresses = node.ipvs.iter().flat_map(|ipvs| &ipvs.addresses);
    let answered: Vec<_> =
        addresses.filter_map(|&ip| Some(format!("{ip} on {}", node.network.answers_arp_for(ip)?))).collect();
    if answered.is_empty() {
        return Ok(vec![Finding::ok("no address depends on kube-ipvs0 for ARP")]);
    }
    Ok(vec![Level::Warning.finding(
        format!(
            "this node answers ARP for these addresses only because they are assigned to kube-ipvs0: {}",
            units::some_of(&answered)
        ),
        "if no other node has the address, announce it with MetalLB or kube-vip, or route it to a node",
    )])
}
