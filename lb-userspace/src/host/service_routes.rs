//! Routes that take the node's own packets for Services to the agent's device.
//!
//! A packet reaches an egress hook only if it has a route, and only once its next hop has answered ARP or NDP.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    mem,
    net::IpAddr,
};

use anyhow::{Context, Result};
use ipnet::IpNet;
use tracing::warn;

use super::{
    cache::NetlinkCache,
    events::Event,
    gateways::Gateways,
    netlink::{self, Netlink},
    own_device,
    routes::{self, Route, RouteAttributes, RouteKey},
    rules::{self, ServicePort},
};

const IPV6_MINIMUM_MTU: u32 = 1280;
/// The kernel walks the rules for every packet that it routes.
const MOST_RULES: usize = 1024;

/// Where Services are.
#[derive(Clone, Copy, Debug)]
pub struct Destinations<'a> {
    /// The ranges of ClusterIPs, if the cluster tells them.
    pub ranges: &'a [IpNet],
    /// The ClusterIPs.
    pub cluster_ips: &'a BTreeSet<IpAddr>,
    /// The ports of external and load-balancer IPs. Their other ports may be another host's.
    pub external: &'a BTreeSet<ServicePort>,
}

#[derive(Default)]
pub(super) struct ServiceRoutes {
    /// `None` once an event may have outdated it.
    table: Option<Table>,
    /// The ranges that had a ClusterIP in the last pass, and the gateways behind which they lie.
    ranges: Vec<IpNet>,
    pub gateways: Gateways,
    /// Whether the last pass had an address that did not simply lie behind a gateway.
    has_candidates: bool,
    /// Whether it wanted more than [`MOST_RULES`].
    too_many_rules: bool,
}

#[derive(Default)]
struct Table {
    ours: BTreeMap<RouteKey, RouteAttributes>,
    rules: BTreeSet<ServicePort>,
    /// Everyone else's routes. A lookup cannot tell of them: ours would answer it.
    others: HashMap<IpNet, Route>,
    prefix_lengths: BTreeSet<u8>,
    /// The destinations of those that have no gateway, on a device that resolves neighbours.
    on_link: BTreeSet<IpNet>,
    /// The destinations of those that refuse packets.
    refused: BTreeSet<IpNet>,
    /// Where a policy rule may keep packets from the main table: what rules name, and what other tables refuse.
    diverted: BTreeSet<IpNet>,
    /// Addresses there that a lookup found a way to.
    not_refused: HashSet<IpAddr>,
    /// The source address that each of `others` gives, once it has been looked up.
    sources: HashMap<IpNet, Option<IpAddr>>,
    held: HashSet<IpAddr>,
    /// Addresses that a lookup found to be the node's own, or routed by a policy rule.
    reached: HashSet<IpAddr>,
}

impl ServiceRoutes {
    /// Notes what `event` outdates, and says whether it calls for another [`sync`](Self::sync).
    pub fn notice(&mut self, event: &Event) -> bool {
        let (outdates, urgent) = match event {
            Event::Route { route, .. } | Event::RouteGone(route) if route.ours => {
                // The echo of our own change agrees with the table.
                let expected = self.table.as_ref().is_some_and(|it| it.ours.contains_key(&route.key()));
                (expected != matches!(event, Event::Route { .. }), true)
            }
            // A routing daemon changes routes to other nodes all day.
            Event::Route { route, .. } | Event::RouteGone(route) => {
                let covers = self.ranges.iter().any(|range| route.destination.contains(range));
                let on_link = !route.through_gateway && route.leads_to_network();
                (true, self.has_candidates || covers || on_link || route.refuses)
            }
            Event::Rule => (true, true),
            Event::Qdisc(_) | Event::Filter(_) | Event::Setting => (false, false),
            _ => (true, self.has_candidates),
        };
        if outdates {
            self.table = None;
        }
        outdates && urgent
    }

    pub fn sync(
        &mut self,
        netlink: &mut Netlink,
        cache: &NetlinkCache,
        wanted: Destinations<'_>,
    ) -> Result<()> {
        let table = match &mut self.table {
            Some(table) => table,
            outdated => outdated.insert(Table::read(netlink, cache).context("cannot read the routes")?),
        };
        let candidates = table.candidates(cache, wanted.cluster_ips);
        // A range with no ClusterIP may be of a family that the node lacks.
        let in_use = |it: &&IpNet| wanted.cluster_ips.range(it.network()..=it.broadcast()).next().is_some();
        self.ranges = wanted.ranges.iter().filter(in_use).map(IpNet::trunc).collect();
        let covers = self.ranges.iter().filter_map(|&range| table.cover(range));
        let gateways = covers.flat_map(|cover| &cover.gateways).filter(|it| resolves(cache, it.0));
        self.gateways.watch(netlink, gateways.copied()).context("cannot resolve a gateway's MAC address")?;
        // Real hosts may lie in a range. So it is routed whole only while none of them could be reached.
        let mut cut_off = Vec::new();
        for &range in &self.ranges {
            let is_cut_off = match table.cover(range) {
                Some(cover) => self.gateways.are_all_silent(&cover.gateways),
                None => !table.is_routed_by_policy(netlink, range)?,
            };
            if is_cut_off {
                cut_off.push(range);
            }
        }
        let mut keys: BTreeSet<_> = cut_off.iter().copied().map(RouteKey::Main).collect();
        let diverted = within(&table.diverted, wanted.cluster_ips);
        for &ip in candidates.union(&diverted) {
            if diverted.contains(&ip) && table.is_refused_by_policy(netlink, cache, ip)? {
                keys.insert(RouteKey::Local(ip.into()));
            } else if !table.follows_a_range(ip, &cut_off) && table.needs(netlink, ip)? {
                keys.insert(table.winning_key(ip));
            }
        }
        let mut ports = BTreeSet::new();
        for &port in wanted.external {
            if !table.needs(netlink, port.0)? {
                continue;
            }
            if table.cover(port.0.into()).is_none() {
                // Reverse-path filtering ignores ports in rules for `lo`, and would drop the replies.
                keys.insert(table.winning_key(port.0));
            } else if ports.len() <= MOST_RULES {
                keys.insert(RouteKey::Ruled(port.0.into()));
                ports.insert(port);
            }
        }
        self.has_candidates = !candidates.is_empty() || !diverted.is_empty() || !keys.is_empty();
        let had_too_many = mem::replace(&mut self.too_many_rules, ports.len() > MOST_RULES);
        if self.too_many_rules
            && let Some((ip, _, port)) = ports.pop_last()
            && !had_too_many
        {
            warn!(
                "more than {MOST_RULES} ports of external addresses are on-link, which is the limit for \
                 routing rules. From port {port} of {ip} onwards, the node can connect to them only if \
                 some host answers ARP or NDP for the address"
            );
        }
        table.set_routes(netlink, cache, &keys).and(table.set_rules(netlink, &ports))
    }
}

impl Table {
    fn read(netlink: &mut Netlink, cache: &NetlinkCache) -> netlink::Result<Self> {
        let mut table = Self {
            rules: rules::ours(netlink)?.into_iter().collect(),
            held: cache.addresses.iter().map(|address| address.ip()).collect(),
            diverted: rules::foreign_destinations(netlink)?.into_iter().collect(),
            ..Self::default()
        };
        let all = routes::all(netlink)?;
        for route in &all {
            if route.ours {
                table.ours.insert(route.key(), route.attributes);
            // Of several routes to one destination, the kernel lists the best first.
            } else if route.general && !table.others.contains_key(&route.destination) {
                let on_link = !route.through_gateway && route.devices.iter().any(|&it| resolves(cache, it));
                if on_link {
                    table.on_link.insert(route.destination);
                }
                if route.refuses {
                    table.refused.insert(route.destination);
                }
                table.prefix_lengths.insert(route.destination.prefix_len());
                table.others.insert(route.destination, route.clone());
            // A VRF's table ends with an unreachable default, which concerns only that VRF.
            } else if route.refuses && !route.general && route.destination.prefix_len() > 0 {
                table.diverted.insert(route.destination);
            }
        }
        Ok(table)
    }

    /// Those of `ips` that may need a route, found without a look at those behind a default gateway.
    fn candidates(&self, cache: &NetlinkCache, ips: &BTreeSet<IpAddr>) -> BTreeSet<IpAddr> {
        let mut without_default = Vec::new();
        if !cache.routes.ipv4_default {
            without_default.push(IpNet::V4(Default::default()));
        }
        if !cache.routes.ipv6_default {
            without_default.push(IpNet::V6(Default::default()));
        }
        within(without_default.iter().chain(&self.on_link).chain(&self.refused), ips)
    }

    /// Others' routes to all of `network`, best first.
    fn covers(&self, network: IpNet) -> impl Iterator<Item = &Route> {
        let lengths = self.prefix_lengths.range(..=network.prefix_len()).rev();
        lengths.filter_map(move |&length| self.others.get(&IpNet::new(network.addr(), length).ok()?.trunc()))
    }

    /// The route that all of `network` would take but for ours. One that refuses it is as good as none.
    fn cover(&self, network: IpNet) -> Option<&Route> {
        self.covers(network).next().filter(|route| !route.refuses)
    }

    /// Where our route to `ip` must be. In the main table it would lose to a refusal of that very address.
    fn winning_key(&self, ip: IpAddr) -> RouteKey {
        let host = ip.into();
        if self.refused.contains(&host) { RouteKey::Local(host) } else { RouteKey::Main(host) }
    }

    /// Whether our route to one of `ranges` is the best for `ip`.
    fn follows_a_range(&self, ip: IpAddr, ranges: &[IpNet]) -> bool {
        let other_length = self.covers(ip.into()).next().map(|route| route.destination.prefix_len());
        ranges.iter().any(|range| range.contains(&ip) && Some(range.prefix_len()) > other_length)
    }

    /// Whether a single address is on-link or has no route.
    fn needs(&mut self, netlink: &mut Netlink, ip: IpAddr) -> Result<bool> {
        if self.held.contains(&ip) || self.reached.contains(&ip) {
            return Ok(false);
        }
        if let Some(route) = self.cover(ip.into()) {
            return Ok(self.on_link.contains(&route.destination));
        }
        let reached = self.is_routed_by_policy(netlink, ip.into())?;
        if reached {
            self.reached.insert(ip);
        }
        Ok(!reached)
    }

    /// Whether there is a way to `network`, for which the main table has nobody else's route.
    fn is_routed_by_policy(&self, netlink: &mut Netlink, network: IpNet) -> Result<bool> {
        Ok(!self.ours.contains_key(&RouteKey::Main(network))
            && !self.ours.contains_key(&RouteKey::Local(network))
            && routes::reaches(netlink, network.addr())
                .with_context(|| format!("cannot look up the route to {network}"))?)
    }

    /// Whether the node has no way to a ClusterIP in `diverted`, but for ours.
    ///
    /// Our route hides the answer, so it stays while the rule or refusal does. No real host has the address.
    fn is_refused_by_policy(
        &mut self,
        netlink: &mut Netlink,
        cache: &NetlinkCache,
        ip: IpAddr,
    ) -> Result<bool> {
        if self.held.contains(&ip) || self.not_refused.contains(&ip) {
            return Ok(false);
        }
        if self.ours.contains_key(&RouteKey::Local(ip.into())) {
            return Ok(true);
        }
        let way = routes::way_to(netlink, ip).with_context(|| format!("cannot look up the route to {ip}"))?;
        let is_refused = way.is_none_or(|(device, _)| cache.devices.get(&device).is_some_and(own_device::is));
        if !is_refused {
            self.not_refused.insert(ip);
        }
        Ok(is_refused)
    }

    /// The source address that the node would use for `network` but for our route, and any refusal.
    fn source(
        &mut self,
        netlink: &mut Netlink,
        cache: &NetlinkCache,
        network: IpNet,
    ) -> netlink::Result<Option<IpAddr>> {
        let cover = self.covers(network).find_map(|it| Some((it.destination, *it.devices.first()?)));
        let Some((cover, device)) = cover else { return Ok(None) };
        if let Some(&source) = self.sources.get(&cover) {
            return Ok(source);
        }
        // A rule that refuses `network` refuses this lookup too.
        let source = routes::source_by(netlink, network.addr(), device)?.or_else(|| {
            let on_device =
                cache.addresses.iter().filter(|it| it.index == device && it.is_preferred_source());
            on_device.map(|it| it.ip()).find(|ip| ip.is_ipv4() == network.addr().is_ipv4())
        });
        self.sources.insert(cover, source);
        Ok(source)
    }

    /// One address that cannot be routed does not keep the others from their routes.
    fn set_routes(
        &mut self,
        netlink: &mut Netlink,
        cache: &NetlinkCache,
        keys: &BTreeSet<RouteKey>,
    ) -> Result<()> {
        let own = cache.devices.values().find(|device| own_device::is(device)).map(|device| device.index);
        let (mtu, mut outcome) = (narrowest_mtu(cache), Ok(()));
        let needless: Vec<_> = self.ours.keys().copied().filter(|key| !keys.contains(key)).collect();
        for key in needless {
            let removed = routes::delete_ours(netlink, key);
            if removed.is_ok() {
                self.ours.remove(&key);
            }
            outcome = outcome
                .and(removed.with_context(|| format!("cannot remove the route to {}", key.destination())));
        }
        for &key in keys {
            let ensured = self.ensure_route(netlink, cache, key, own, mtu);
            outcome = outcome.and(ensured.with_context(|| format!("cannot route {}", key.destination())));
        }
        outcome
    }

    fn ensure_route(
        &mut self,
        netlink: &mut Netlink,
        cache: &NetlinkCache,
        key: RouteKey,
        own: Option<u32>,
        mtu: u32,
    ) -> Result<()> {
        let attributes = RouteAttributes { mtu, source: self.source(netlink, cache, key.destination())? };
        if self.ours.get(&key) != Some(&attributes) {
            let own = own.with_context(|| format!("the device {} is missing", own_device::NAME))?;
            routes::set_ours(netlink, key, own, attributes)?;
            self.ours.insert(key, attributes);
        }
        Ok(())
    }

    fn set_rules(&mut self, netlink: &mut Netlink, ports: &BTreeSet<ServicePort>) -> Result<()> {
        let mut outcome = Ok(());
        for port in &self.rules ^ ports {
            let changed = if ports.contains(&port) {
                rules::add(netlink, port).map(|()| _ = self.rules.insert(port))
            } else {
                rules::delete(netlink, port).map(|()| _ = self.rules.remove(&port))
            };
            outcome = outcome
                .and(changed.with_context(|| format!("cannot change the routing rule for {}", port.0)));
        }
        outcome
    }
}

/// Those of `ips` that lie in any of `networks`.
fn within<'a>(networks: impl IntoIterator<Item = &'a IpNet>, ips: &BTreeSet<IpAddr>) -> BTreeSet<IpAddr> {
    networks
        .into_iter()
        .flat_map(|network| ips.range(network.network()..=network.broadcast()))
        .copied()
        .collect()
}

/// Whether a packet waits for ARP or NDP before it leaves by this device.
fn resolves(cache: &NetlinkCache, device: u32) -> bool {
    cache.devices.get(&device).is_some_and(|it| !it.has(libc::IFF_NOARP) && !it.has(libc::IFF_LOOPBACK))
}

/// The stack sizes packets for the route, but they leave by the device that leads to the backend.
fn narrowest_mtu(cache: &NetlinkCache) -> u32 {
    let devices = cache.routes.to_networks.iter().filter_map(|index| cache.devices.get(index));
    devices
        .map(|device| device.mtu)
        .min()
        .unwrap_or(libc::ETH_DATA_LEN as u32)
        .clamp(IPV6_MINIMUM_MTU, 65_000)
}
