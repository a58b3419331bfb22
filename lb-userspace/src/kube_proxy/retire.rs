//! Retiring what kube-proxy's IPVS mode leaves behind, without cutting its connections.
//!
//! An IPVS connection needs its real server, its virtual server and that server's address on
//! `kube-ipvs0`, so these stay while it lasts. Meanwhile IPVS still sees the node's own new
//! connections before the datapath does. Each virtual server is therefore made to let them through:
//! its real servers get weight 0, and it gains one that is the virtual server itself, reached by
//! direct routing. IPVS then passes the packet on unchanged, to the egress hook of `lo`.
//!
//! Those new connections would still break when the address goes, for two reasons. The kernel gives them
//! that address as their source. And kube-proxy's rules masquerade them, which ties them to `lo`.
//! [`hand_over_ipvs`] removes both causes.

use std::{
    collections::{BTreeMap, HashSet},
    net::IpAddr,
};

use anyhow::{Context, Result};
use ipnet::IpNet;
use lb_common::Protocol;
use tracing::{info, warn};

use super::{
    ipvs::{DIRECT_ROUTING, Ipvs, RealServer, VirtualServer},
    ownership::Ownership,
};
use crate::{
    firewall::kube_proxy_rules,
    host::{
        Host,
        addresses::{self, InterfaceAddress},
        cache::NetlinkCache,
        links::{self, KUBE_IPVS_DEVICE as DEVICE},
        local_routes,
        netlink::{self, Netlink},
        sockets::{self, Socket},
    },
};

const UDP: u8 = Protocol::Udp as u8;

/// What remains of kube-proxy's IPVS mode. All zeros once the change-over is complete.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct IpvsLeftovers {
    /// Its virtual servers that are kept for the sake of open connections.
    pub virtual_servers: usize,
    /// Those connections, with the node's sockets that have such a server's address as their source.
    pub connections: u64,
}

/// What remains of each address that is still needed.
type Kept = BTreeMap<IpAddr, IpvsLeftovers>;

/// What one pass over the virtual servers has left.
struct Pass {
    kept: Kept,
    /// The last error of a single address. Such an address is kept, and does not hold up the others.
    outcome: Result<()>,
}

/// Which connections keep their virtual server and its address.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Keep {
    /// Also those that the virtual server has only let through.
    All,
    /// Those that IPVS has scheduled, and those whose source is the address.
    Dependent,
    None,
}

/// Takes the next step in retiring what kube-proxy's IPVS mode left, and says what remains.
///
/// Call it only while the datapath serves every Service. Without `kube-ipvs0` it does nothing.
/// Virtual servers in the `excluded` ranges are left alone, unless kube-proxy's ipsets list them.
/// It leaves kube-proxy's chains alone.
pub(crate) fn retire_ipvs(host: &mut Host, excluded: &[IpNet]) -> Result<IpvsLeftovers> {
    with_remains(host, excluded, |remains| remains.retire(Keep::All))
}

/// Like [`retire_ipvs`], but it also removes kube-proxy's NAT chains, and the node's new connections keep nothing.
///
/// If that `is_overdue`, it closes the connections that remain.
pub(super) fn hand_over_ipvs(host: &mut Host, excluded: &[IpNet], is_overdue: bool) -> Result<IpvsLeftovers> {
    with_remains(host, excluded, |remains| {
        let released = remains.release_new_connections();
        if !is_overdue {
            return released.and_then(|()| remains.retire(Keep::Dependent));
        }
        // No error may put the deadline off.
        remains.abort_sockets();
        remains.retire(Keep::None).and_then(|left| released.map(|()| left))
    })
}

fn with_remains(
    host: &mut Host,
    excluded: &[IpNet],
    step: impl FnOnce(&mut Remains<'_>) -> Result<IpvsLeftovers>,
) -> Result<IpvsLeftovers> {
    let (netlink, cache) = host.refreshed()?;
    // The device goes last, so without it there is nothing to do and no module to load.
    let Some(device) = cache.devices.values().find(|device| device.is_kube_ipvs()) else {
        return Ok(IpvsLeftovers::default());
    };
    Remains::read(netlink, cache, device.index, excluded)
        .and_then(|mut remains| step(&mut remains))
        .context("cannot retire kube-proxy's IPVS state")
}

/// `kube-ipvs0`, with its addresses and virtual servers.
struct Remains<'a> {
    netlink: &'a mut Netlink,
    cache: &'a NetlinkCache,
    device: u32,
    ownership: Ownership,
    /// Those that no other device has.
    addresses: Vec<InterfaceAddress>,
}

impl<'a> Remains<'a> {
    fn read(
        netlink: &'a mut Netlink,
        cache: &'a NetlinkCache,
        device: u32,
        excluded: &[IpNet],
    ) -> Result<Self> {
        let ownership = Ownership::read(cache, device, excluded).context("cannot read its ipsets")?;
        let is_only_there = |it: &&InterfaceAddress| !ownership.node_addresses.contains(&it.ip());
        let addresses = cache.addresses.iter().filter(is_only_there).copied().collect();
        Ok(Self { netlink, cache, device, ownership, addresses })
    }

    /// The node's sockets that could send nothing more once their source had left the device.
    fn bound_sockets(&self) -> Result<Vec<Socket>> {
        let held: HashSet<_> = self.addresses.iter().map(InterfaceAddress::ip).collect();
        let all = sockets::connected().context("cannot read the node's sockets")?;
        Ok(all.into_iter().filter(|socket| held.contains(&socket.local.ip())).collect())
    }

    /// Makes the node's new connections independent of the device.
    fn release_new_connections(&mut self) -> Result<()> {
        if kube_proxy_rules::has_nat_chains()? {
            // What IPVS schedules needs those chains, so it must first stop scheduling.
            self.retire_servers(Keep::All, Kept::new())?;
            kube_proxy_rules::remove_nat_chains()?;
        }
        local_routes::add(self.netlink, self.cache, self.device, &self.addresses)
            .context("cannot add the local routes")
    }

    /// A TCP socket without its source would hang. A UDP socket gets an error when it sends.
    fn abort_sockets(&self) {
        let aborted = self.bound_sockets().and_then(|sockets| {
            let tcp = sockets.iter().filter(|socket| socket.protocol == Protocol::Tcp);
            Ok(tcp.map(sockets::abort).fold(Ok(()), netlink::Result::and)?)
        });
        if let Err(error) = aborted {
            warn!("cannot reset the node's own IPVS connections, so they will time out: {error:#}");
        }
    }

    fn retire(&mut self, keep: Keep) -> Result<IpvsLeftovers> {
        let with_sockets = if keep == Keep::None { Kept::new() } else { self.count_sockets()? };
        let Pass { kept, outcome } = self.retire_servers(keep, with_sockets)?;
        if kept.is_empty() {
            links::delete(self.netlink, self.device).with_context(|| format!("cannot delete {DEVICE}"))?;
            local_routes::delete_all(self.netlink).context("cannot remove the local routes")?;
            info!("removed {DEVICE} and the last of kube-proxy's IPVS virtual servers");
            return Ok(IpvsLeftovers::default());
        }
        let on_device = self.cache.addresses.iter().filter(|it| it.index == self.device);
        for address in on_device.filter(|it| !kept.contains_key(&it.ip())) {
            addresses::delete(self.netlink, address)
                .and_then(|()| local_routes::delete(self.netlink, address.ip()))
                .with_context(|| format!("cannot remove {}", address.ip()))?;
        }
        outcome?;
        Ok(IpvsLeftovers {
            virtual_servers: kept.values().map(|left| left.virtual_servers).sum(),
            connections: kept.values().map(|left| left.connections).sum(),
        })
    }

    fn count_sockets(&self) -> Result<Kept> {
        let (mut kept, mut seen) = (Kept::new(), HashSet::new());
        for Socket { local, remote, .. } in self.bound_sockets()? {
            // A connection with both ends on the node has two sockets.
            let is_new = seen.insert((local.min(remote), local.max(remote)));
            kept.entry(local.ip()).or_default().connections += u64::from(is_new);
        }
        Ok(kept)
    }

    /// Deletes the virtual servers that nothing needs, and adds the others to `kept`.
    fn retire_servers(&self, keep: Keep, mut kept: Kept) -> Result<Pass> {
        let Some(mut ipvs) = Ipvs::open()? else { return Ok(Pass { kept, outcome: Ok(()) }) };
        let mut by_address = BTreeMap::<_, Vec<_>>::new();
        for server in ipvs.virtual_servers()?.into_iter().filter(|&server| self.ownership.includes(server)) {
            by_address.entry(server.address.ip()).or_default().push(server);
        }
        let mut outcome = Ok(());
        for (ip, servers) in by_address {
            let sockets = kept.get(&ip).map_or(0, |left| left.connections);
            let connections = match retire_address(&mut ipvs, &servers, sockets, keep) {
                Ok(0) => continue,
                Ok(connections) => connections,
                Err(error) => {
                    outcome = Err(error).with_context(|| format!("virtual servers of {ip}"));
                    sockets
                }
            };
            kept.insert(ip, IpvsLeftovers { virtual_servers: servers.len(), connections });
        }
        Ok(Pass { kept, outcome })
    }
}

/// Deletes the virtual servers of one address unless it is the source of `sockets` or any has connections to `keep`.
///
/// Returns the larger of the two counts, since IPVS may have counted those sockets too.
fn retire_address(
    ipvs: &mut Ipvs,
    servers: &[VirtualServer],
    sockets: u64,
    keep: Keep,
) -> netlink::Result<u64> {
    let mut tables = Vec::new();
    let mut scheduled = 0;
    for &server in servers {
        let reals = ipvs.real_servers(server)?;
        let counts = |real: &&RealServer| match keep {
            Keep::All => true,
            Keep::Dependent => real.method != DIRECT_ROUTING,
            Keep::None => false,
        };
        scheduled += reals.iter().filter(counts).map(|real| open_connections(server, real)).sum::<u64>();
        tables.push((server, reals));
    }
    let connections = scheduled.max(sockets);
    for (server, reals) in tables {
        if connections == 0 { ipvs.delete(server)? } else { let_through(ipvs, server, &reals)? }
    }
    Ok(connections)
}

fn open_connections(server: VirtualServer, real: &RealServer) -> u64 {
    match server.protocol {
        // A UDP flow would hold on to a backend that may be gone.
        UDP => 0,
        // New connections keep arriving here, so there would always be some closing.
        _ if real.address == server.address => real.active.into(),
        _ => u64::from(real.active) + u64::from(real.inactive),
    }
}

fn let_through(ipvs: &mut Ipvs, server: VirtualServer, reals: &[RealServer]) -> netlink::Result<()> {
    let (itself, backends): (Vec<&RealServer>, Vec<_>) =
        reals.iter().partition(|real| real.address == server.address);
    if !itself.iter().any(|real| real.method == DIRECT_ROUTING) {
        ipvs.schedule_plainly(server)?;
        let passage =
            RealServer { address: server.address, method: DIRECT_ROUTING, weight: 1, active: 0, inactive: 0 };
        // A backend on the host network can have the very address and port of an external IP.
        if itself.is_empty() { ipvs.add_real(server, &passage)? } else { ipvs.update_real(server, &passage)? }
    }
    for real in backends {
        // A backend with a weight may have gained a connection since it was counted.
        if real.weight > 0 && server.protocol != UDP {
            ipvs.update_real(server, &RealServer { weight: 0, ..*real })?;
        } else if open_connections(server, real) == 0 {
            ipvs.delete_real(server, real)?;
        }
    }
    Ok(())
}
