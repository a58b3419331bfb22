//! `lbctl doctor`: what on this node would keep viplane from working, or would change with it.

mod finding;
mod firewall;
mod kernel;
mod kube_proxy;
mod node;

use std::io::{self, Write};

use anyhow::{Context, Result};
use lb_common::SettingsFlags;

pub use self::{finding::Level, node::Options};
use self::{
    finding::{Finding, or_ok},
    node::Node,
};
use super::{
    answer::Answer,
    output::{BAD, GOOD, Output, PLAIN, Report, WARNING, paint},
    status,
};
use crate::{
    datapath::{Maps, Pins},
    firewall::{Cluster, ServiceTraffic},
    hooks,
    host::{addresses, inspect::Snapshot, sysctl},
    model::Family,
};

type Check = fn(&Node<'_>) -> Result<Vec<Finding>>;

const CHECKS: [(&str, Check); 9] = [
    ("kernel", kernel::features),
    ("bpffs", kernel::bpffs),
    ("sysctls", sysctls),
    ("conntrack", conntrack),
    ("viplane", installation),
    ("kube-proxy", kube_proxy::leftovers),
    ("arp", kube_proxy::arp),
    ("firewall", firewall::rules),
    ("policy", firewall::drop_policies),
];

pub(super) fn run(options: &Options, pins: &Pins, out: &mut Output) -> Result<Answer> {
    let findings = examine(options, pins)?;
    out.show(&findings)?;
    Ok(findings.iter().all(|finding| finding.level != Level::Failure).into())
}

/// Runs every check. Each has at least one finding.
pub fn examine(options: &Options, pins: &Pins) -> Result<Vec<Finding>> {
    let node = Node::read(options, pins)?;
    let mut findings = Vec::new();
    for (check, run) in CHECKS {
        let found = run(&node).unwrap_or_else(|error| {
            let remedy = "run as root, or with CAP_BPF, CAP_PERFMON and CAP_NET_ADMIN";
            vec![Level::Failure.finding(format!("cannot run this check: {error:#}"), remedy)]
        });
        findings.extend(found.into_iter().map(|finding| Finding { check, ..finding }));
    }
    Ok(findings)
}

impl<'a> Node<'a> {
    fn read(options: &'a Options, pins: &'a Pins) -> Result<Self> {
        let (network, tables) = (Snapshot::take()?, crate::firewall::read()?);
        let ipvs = network.ipvs_mode()?;
        let maps = pins.map(lb_common::maps::STATUS).exists().then(|| Maps::open(pins));
        let (service_cidrs, node_addresses) = (options.service_cidr.clone(), addresses::held()?);
        let cluster = Cluster { service_cidrs, node_addresses, ..Cluster::default() };
        let mut traffic = ServiceTraffic::new(cluster, options.node_port_range.clone());
        let frontends = crate::kube_proxy::frontends(&tables, ipvs.as_ref());
        for frontend in frontends.context("cannot read kube-proxy's rules")? {
            if frontend.ip().is_unspecified() || network.holds(frontend.ip()) {
                traffic.add_external(frontend);
            } else {
                traffic.add_cluster_ip(frontend);
            }
        }
        if let Some(Ok(maps)) = &maps {
            maps.describe_traffic(&mut traffic)?;
        }
        Ok(Self { options, pins, network, maps, tables, ipvs, traffic })
    }
}

fn sysctls(node: &Node<'_>) -> Result<Vec<Finding>> {
    let fault = |fault: String| {
        let (message, remedy) = fault.rsplit_once(": ").unwrap_or((&fault, "correct this setting"));
        Level::Failure.finding(message, remedy)
    };
    let families = Family::ALL.into_iter().filter(|&family| node.serves(family));
    let mut findings: Vec<_> = families.flat_map(sysctl::faults).map(fault).collect();
    let unmet = sysctl::unmet_for_fast_path().join(" ");
    if node.settings().is_some_and(|it| it.flags.has(SettingsFlags::FAST_PATH)) && !unmet.is_empty() {
        findings.push(Level::Failure.finding(
            "conntrack is not set up for the fast path, so connections may hang",
            format!("sysctl -w {unmet}"),
        ));
    }
    Ok(or_ok(findings, "IP forwarding is enabled, and no sysctl conflicts with viplane"))
}

fn conntrack(_: &Node<'_>) -> Result<Vec<Finding>> {
    let Some(table) = sysctl::conntrack_use() else {
        return Ok(vec![Finding::ok("conntrack is not loaded")]);
    };
    let level = if table.entries >= table.limit { Level::Failure } else { Level::Warning };
    let finding =
        status::conntrack_problem(table).map(|problem| level.finding(problem.message, problem.remedy));
    Ok(or_ok(finding.into_iter().collect(), "the conntrack table has enough free entries"))
}

fn installation(node: &Node<'_>) -> Result<Vec<Finding>> {
    let maps = match &node.maps {
        None => return Ok(vec![Finding::ok("viplane is not installed on this node")]),
        Some(Err(error)) => {
            return Ok(vec![
                Level::Failure.finding(format!("{error:#}"), "use the same version of lbctl as of lb-agent"),
            ]);
        }
        Some(Ok(maps)) => maps,
    };
    let inventory = &node.network.inventory;
    let problems = status::problems(maps, inventory, &hooks::list(&node.pins.links(), inventory)?)?;
    let findings =
        problems.into_iter().map(|problem| Level::Failure.finding(problem.message, problem.remedy));
    Ok(or_ok(
        findings.collect(),
        "the agent is running and in sync, and the BPF programs are attached to every device",
    ))
}

impl Report for Vec<Finding> {
    fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        for Finding { check, level, message, remedy } in self {
            let level = match level {
                Level::Ok => paint(GOOD, "ok  "),
                Level::Warning => paint(WARNING, "warn"),
                Level::Failure => paint(BAD, "FAIL"),
            };
            writeln!(out, "{level}  {check:10}  {}", paint(PLAIN, message))?;
            if let Some(remedy) = remedy {
                writeln!(out, "{:18}remedy: {}", "", paint(PLAIN, remedy))?;
            }
        }
        Ok(())
    }
}
