//! Counting and removing what kube-proxy has left in netfilter, in any of its modes.

use anyhow::{Context, Result};
use ipnet::IpNet;
use tracing::debug;

use super::retire::hand_over_ipvs;
use crate::{
    firewall::kube_proxy_rules,
    host::{Host, inspect::Snapshot, ipset, local_routes, netlink::Netlink},
};

/// How the names of kube-proxy's ipsets go on after `KUBE-` or `KUBE-6-`. kube-router's start with `KUBE-` too.
const IPSETS: [&str; 7] =
    ["CLUSTER-IP", "EXTERNAL-IP", "LOAD-BAL", "NODE-PORT", "LOOP-BACK", "HEALTH-CHECK", "IPVS-IPS"];

/// How much of each kind the node has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Leftovers {
    pub nftables_tables: usize,
    pub iptables_chains: usize,
    pub ipsets: usize,
    /// `None` once `kube-ipvs0` has gone.
    pub ipvs_virtual_servers: Option<usize>,
}

impl Leftovers {
    pub fn count() -> Result<Self> {
        Ok(Self {
            nftables_tables: kube_proxy_rules::count_tables()?,
            iptables_chains: kube_proxy_rules::count_chains()?,
            ipsets: ipsets(&mut Netlink::netfilter()?)?.len(),
            ipvs_virtual_servers: Snapshot::take()?.ipvs_mode()?.map(|ipvs| ipvs.virtual_servers.len()),
        })
    }

    /// Removes as much of these as nothing needs. If that `is_overdue`, open connections no longer count.
    ///
    /// Call it only while the datapath serves every Service and kube-proxy is not running. It needs a runtime.
    pub fn remove(&self, excluded: &[IpNet], is_overdue: bool) -> Result<()> {
        if self.nftables_tables > 0 {
            kube_proxy_rules::remove_tables().context("cannot remove kube-proxy's nftables tables")?;
        }
        // IPVS's connections need the filter chains, and the ipsets tell which virtual servers are kube-proxy's.
        if self.ipvs_virtual_servers.is_some() {
            return hand_over_ipvs(&mut Host::subscribe()?, excluded, is_overdue).map(drop);
        }
        if self.ipsets > 0 {
            // An agent may have been killed just after it had deleted `kube-ipvs0`.
            local_routes::delete_all(&mut Netlink::route()?).context("cannot remove the local routes")?;
        }
        if self.iptables_chains > 0 {
            kube_proxy_rules::remove_chains().context("cannot remove kube-proxy's iptables chains")?;
        }
        let mut netfilter = Netlink::netfilter()?;
        for name in ipsets(&mut netfilter)? {
            // The kernel refuses while a rule uses the set, and for a moment after that rule has gone.
            if let Err(error) = ipset::destroy(&mut netfilter, &name) {
                debug!("cannot destroy the ipset {name:?}: {error}");
            }
        }
        Ok(())
    }
}

fn ipsets(netfilter: &mut Netlink) -> Result<Vec<String>> {
    let is_kube_proxys = |name: &String| {
        let rest = name.strip_prefix("KUBE-6-").or(name.strip_prefix("KUBE-"));
        rest.is_some_and(|rest| IPSETS.iter().any(|start| rest.starts_with(start)))
    };
    Ok(ipset::names(netfilter)
        .context("cannot list the ipsets")?
        .into_iter()
        .filter(is_kube_proxys)
        .collect())
}
