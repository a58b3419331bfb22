//! What the checks are told of the node.

use std::ops::RangeInclusive;

use anyhow::Result;
use ipnet::IpNet;
use lb_common::{Handover, NatChoice};

use crate::{
    config::parse_nat,
    datapath::{Maps, Pins},
    firewall::{ServiceTraffic, Table},
    host::inspect::Snapshot,
    kube_proxy::IpvsMode,
    model::Family,
};

const DEFAULT_MARK: u32 = 0x4000;

#[derive(clap::Args)]
pub struct Options {
    /// Service CIDRs to check, in addition to the addresses that viplane or kube-proxy serves on this node
    #[arg(long, value_name = "CIDR", value_delimiter = ',')]
    pub service_cidr: Vec<IpNet>,
    /// The API server's NodePort range
    #[arg(long, value_name = "FIRST-LAST", default_value = "30000-32767", value_parser = parse_ports)]
    pub node_port_range: RangeInclusive<u16>,
    /// Check the firewall as if the agent ran with this --nat [default: the agent's setting, or else auto]
    #[arg(long, value_name = "auto|bpf|netfilter", value_parser = parse_nat)]
    pub nat: Option<NatChoice>,
}

fn parse_ports(text: &str) -> Result<RangeInclusive<u16>, &'static str> {
    let range = text.split_once('-').and_then(|(first, last)| Some(first.parse().ok()?..=last.parse().ok()?));
    range.filter(|range| !range.is_empty()).ok_or("expected two ports such as 30000-32767")
}

/// What the checks look at.
pub struct Node<'a> {
    pub options: &'a Options,
    pub pins: &'a Pins,
    pub network: Snapshot,
    /// `None` before viplane is installed.
    pub maps: Option<Result<Maps>>,
    pub tables: Vec<Table>,
    pub ipvs: Option<IpvsMode>,
    pub traffic: ServiceTraffic,
}

impl Node<'_> {
    pub fn settings(&self) -> Option<lb_common::Settings> {
        self.maps.as_ref()?.as_ref().ok()?.settings.get().ok()
    }

    pub fn handover(&self) -> Result<Handover> {
        let Some(Ok(maps)) = &self.maps else { return Ok(Handover::Manual) };
        Ok(maps.status.get()?.handover())
    }

    pub fn masquerade_mark(&self) -> u32 {
        self.settings().map_or(DEFAULT_MARK, |settings| settings.masquerade_mark)
    }

    pub fn nat(&self) -> Result<NatChoice> {
        Ok(match (self.options.nat, &self.maps) {
            (Some(asked), _) => asked,
            // The maps of layout 1 have no such status, and their agent has only BPF NAT.
            (None, Some(Ok(maps))) => maps.nat_status()?.map_or(NatChoice::Bpf, |status| status.configured()),
            (None, _) => NatChoice::Auto,
        })
    }

    /// With nothing to go by, the cluster is taken to be IPv4.
    pub fn serves(&self, family: Family) -> bool {
        if self.traffic.knows_cluster_ips() { self.traffic.has(family) } else { family == Family::V4 }
    }
}
