//! Routes as the kernel describes them, and the little that the agent keeps of them.

use std::{
    collections::BTreeSet,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use bytemuck::{Pod, Zeroable};
use ipnet::IpNet;
use libc::{
    RT_TABLE_LOCAL, RT_TABLE_MAIN, RTA_DST, RTA_GATEWAY, RTA_METRICS, RTA_MULTIPATH, RTA_OIF, RTA_PREFSRC,
    RTA_PRIORITY, RTA_TABLE, RTM_DELROUTE, RTM_GETROUTE, RTM_NEWROUTE, RTN_BLACKHOLE, RTN_PROHIBIT,
    RTN_UNICAST, RTN_UNREACHABLE,
};
use nix::errno::Errno;

use super::netlink::{self, Attributes, Netlink, Request, Result, records, split, unless};

const RTA_VIA: u16 = 18;
const RTA_ENCAP_TYPE: u16 = 21;
const RTAX_MTU: u16 = 2;
/// `LWTUNNEL_ENCAP_IP`, `_IP6` and `_XFRM`, which only tell the route's device what to do with a packet.
const DEVICE_ENCAPSULATIONS: [u16; 3] = [2, 4, 10];
/// Marks our routes: `ip route show proto 118`. No routing daemon has this number.
pub(super) const OUR_PROTOCOL: u8 = 118;
/// The table to which our rules lead. CNIs number theirs from one.
pub(super) const OUR_TABLE: u32 = 30_320;
/// Poor enough that anyone else's route to the same address wins.
const OUR_METRIC: u32 = 1 << 30;
/// The errors of no route, and of unreachable, prohibit and blackhole routes.
const REFUSALS: [Errno; 4] = [Errno::ENETUNREACH, Errno::EHOSTUNREACH, Errno::EACCES, Errno::EINVAL];

/// `struct rtmsg`.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub(super) struct RouteHeader {
    pub family: u8,
    pub destination_length: u8,
    pub source_length: u8,
    pub tos: u8,
    pub table: u8,
    pub protocol: u8,
    pub scope: u8,
    pub kind: u8,
    pub flags: u32,
}

/// `struct rtnexthop`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct NextHop {
    length: u16,
    flags: u8,
    weight: u8,
    index: u32,
}

/// The table and the destination of one of our routes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum RouteKey {
    Main(IpNet),
    /// In [`OUR_TABLE`].
    Ruled(IpNet),
    /// In the `local` table, which the kernel consults before any other.
    Local(IpNet),
}

impl RouteKey {
    pub fn destination(self) -> IpNet {
        let (Self::Main(destination) | Self::Ruled(destination) | Self::Local(destination)) = self;
        destination
    }
}

/// What a route tells a socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RouteAttributes {
    /// Zero for the device's.
    pub mtu: u32,
    pub source: Option<IpAddr>,
}

/// A unicast route to somewhere beyond link-local addresses, or a route that refuses packets for there.
#[derive(Clone, Debug)]
pub(crate) struct Route {
    pub destination: IpNet,
    /// Whether it serves every sender: it is in the main table, and not for some sources only.
    pub general: bool,
    pub in_local_table: bool,
    pub ours: bool,
    /// Whether it is a blackhole, unreachable or prohibit route. Then it has no device.
    pub refuses: bool,
    pub attributes: RouteAttributes,
    pub through_gateway: bool,
    pub devices: Vec<u32>,
    /// Each gateway of its own family, after its device.
    pub gateways: Vec<(u32, IpAddr)>,
    /// Those of its devices to which it names a tunnel's far end.
    pub encapsulating: Vec<u32>,
}

impl Route {
    pub fn parse(payload: &[u8]) -> Option<Self> {
        let (header, attributes) = split::<RouteHeader>(payload)?;
        let anywhere: IpAddr = match i32::from(header.family) {
            libc::AF_INET => Ipv4Addr::UNSPECIFIED.into(),
            libc::AF_INET6 => Ipv6Addr::UNSPECIFIED.into(),
            _ => return None,
        };
        let ip = attributes.ip(RTA_DST).unwrap_or(anywhere);
        let link_local = is_ipv6_link_local(ip);
        let refuses = matches!(header.kind, RTN_BLACKHOLE | RTN_UNREACHABLE | RTN_PROHIBIT);
        if header.kind != RTN_UNICAST && !refuses || header.flags & libc::RTM_F_CLONED != 0 || link_local {
            return None;
        }
        let hops = attributes.bytes(RTA_MULTIPATH).unwrap_or_default();
        let hops: Vec<_> = records(hops, |hop: &NextHop| hop.length.into())
            .map(|(hop, rest)| (hop.index, Attributes(rest)))
            .chain(attributes.get(RTA_OIF).map(|index| (index, attributes)))
            // IPv6 puts a refusal on `lo`.
            .filter(|_| !refuses)
            .collect();
        let encapsulates = |hop: &Attributes<'_>| {
            hop.get(RTA_ENCAP_TYPE).is_some_and(|it| DEVICE_ENCAPSULATIONS.contains(&it))
        };
        Some(Self {
            destination: IpNet::new(ip, header.destination_length).ok()?,
            general: header.table == RT_TABLE_MAIN && header.source_length == 0 && header.tos == 0,
            in_local_table: header.table == RT_TABLE_LOCAL,
            refuses,
            ours: header.protocol == OUR_PROTOCOL && attributes.get(RTA_PRIORITY) == Some(OUR_METRIC),
            attributes: RouteAttributes {
                mtu: attributes.nested(RTA_METRICS).get(RTAX_MTU).unwrap_or_default(),
                source: attributes.ip(RTA_PREFSRC),
            },
            through_gateway: attributes
                .iter()
                .any(|(kind, _)| matches!(kind, RTA_GATEWAY | RTA_VIA | RTA_MULTIPATH)),
            devices: hops.iter().map(|&(index, _)| index).collect(),
            gateways: hops.iter().filter_map(|(index, hop)| Some((*index, hop.ip(RTA_GATEWAY)?))).collect(),
            encapsulating: hops
                .iter()
                .filter(|(_, hop)| encapsulates(hop))
                .map(|&(index, _)| index)
                .collect(),
        })
    }

    /// Where it is, if it is ours.
    pub fn key(&self) -> RouteKey {
        if self.general {
            RouteKey::Main(self.destination)
        } else if self.in_local_table {
            RouteKey::Local(self.destination)
        } else {
            RouteKey::Ruled(self.destination)
        }
    }

    /// Whether it leads to more than one directly attached host.
    pub fn leads_to_network(&self) -> bool {
        self.through_gateway || self.destination.prefix_len() < self.destination.max_prefix_len()
    }
}

/// What the routing tables say about devices. It grows with neighbours, not with routes.
#[derive(Debug, Default)]
pub(crate) struct Summary {
    /// Devices behind which lies a network.
    pub to_networks: BTreeSet<u32>,
    /// Devices behind which lies a router.
    pub to_gateways: BTreeSet<u32>,
    /// Those routers, each after its device.
    pub gateways: BTreeSet<(u32, IpAddr)>,
    pub ipv4_default: bool,
    pub ipv6_default: bool,
    /// Devices to which some route of that family names a tunnel's far end.
    pub ipv4_encapsulating: BTreeSet<u32>,
    pub ipv6_encapsulating: BTreeSet<u32>,
}

impl Summary {
    pub fn read(netlink: &mut Netlink) -> Result<Self> {
        let mut summary = Self::default();
        for route in all(netlink)? {
            summary.add(&route);
        }
        Ok(summary)
    }

    /// Takes a new route in, and says whether that changed anything.
    pub fn add(&mut self, route: &Route) -> bool {
        if route.ours || route.refuses {
            return false;
        }
        let mut changed = false;
        for &gateway in &route.gateways {
            changed |= self.gateways.insert(gateway);
        }
        for &device in &route.devices {
            changed |= route.leads_to_network() && self.to_networks.insert(device);
            changed |= route.through_gateway && self.to_gateways.insert(device);
        }
        let ipv4 = route.destination.addr().is_ipv4();
        for &device in &route.encapsulating {
            let devices = if ipv4 { &mut self.ipv4_encapsulating } else { &mut self.ipv6_encapsulating };
            changed |= devices.insert(device);
        }
        if route.general && route.destination.prefix_len() == 0 {
            let default = if ipv4 { &mut self.ipv4_default } else { &mut self.ipv6_default };
            changed |= !std::mem::replace(default, true);
        }
        changed
    }

    pub fn has_encapsulation_for(&self, device: u32) -> bool {
        self.ipv4_encapsulating.contains(&device) || self.ipv6_encapsulating.contains(&device)
    }

    /// Whether the loss of `route` could matter, given which devices' roles depend on routes.
    pub fn rests_on(route: &Route, role_depends_on_routes: impl Fn(u32) -> bool) -> bool {
        route.destination.prefix_len() == 0
            || !route.encapsulating.is_empty()
            || route.leads_to_network() && route.devices.iter().copied().any(role_depends_on_routes)
    }
}

/// The routes of every table.
pub(super) fn all(netlink: &mut Netlink) -> Result<Vec<Route>> {
    netlink.dump(Request::new(RTM_GETROUTE, RouteHeader::default()), Route::parse)
}

pub(super) fn about(kind: u16, destination: IpNet, header: RouteHeader) -> Request {
    let (family, destination_length) = (netlink::family(destination.addr()), destination.prefix_len());
    Request::new(kind, RouteHeader { family, destination_length, ..header }).ip(RTA_DST, destination.addr())
}

/// Whether a socket of the node could send to `ip`, policy rules considered.
pub(super) fn reaches(netlink: &mut Netlink, ip: IpAddr) -> Result<bool> {
    Ok(way_to(netlink, ip)?.is_some())
}

/// The device and the next hop by which a socket of the node would send to `ip`.
pub(super) fn way_to(netlink: &mut Netlink, ip: IpAddr) -> Result<Option<(u32, IpAddr)>> {
    let attributes = netlink.get(about(RTM_GETROUTE, ip.into(), RouteHeader::default()), |reply| {
        let (_, route) = split::<RouteHeader>(reply)?;
        Some((route.get(RTA_OIF).unwrap_or_default(), route.ip(RTA_GATEWAY).unwrap_or(ip)))
    });
    unless(&REFUSALS, attributes)
}

/// The source address of a socket that sends to `ip` by `device`, unless it is good for that link only.
pub(super) fn source_by(netlink: &mut Netlink, ip: IpAddr, device: u32) -> Result<Option<IpAddr>> {
    let request = about(RTM_GETROUTE, ip.into(), RouteHeader::default()).put(RTA_OIF, device);
    let source = netlink.get(request, |reply| Some(split::<RouteHeader>(reply)?.1.ip(RTA_PREFSRC)));
    Ok(unless(&REFUSALS, source)?.flatten().filter(|&ip| !is_ipv6_link_local(ip)))
}

fn is_ipv6_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

fn ours(kind: u16, key: RouteKey) -> Request {
    // Global scope keeps the kernel from taking the device's link-local address as the source.
    let header = RouteHeader {
        protocol: OUR_PROTOCOL,
        scope: libc::RT_SCOPE_UNIVERSE,
        kind: RTN_UNICAST,
        ..RouteHeader::default()
    };
    let table = match key {
        RouteKey::Main(_) => RT_TABLE_MAIN.into(),
        RouteKey::Ruled(_) => OUR_TABLE,
        RouteKey::Local(_) => RT_TABLE_LOCAL.into(),
    };
    about(kind, key.destination(), header).put(RTA_TABLE, table).put(RTA_PRIORITY, OUR_METRIC)
}

pub(super) fn set_ours(
    netlink: &mut Netlink,
    key: RouteKey,
    device: u32,
    attributes: RouteAttributes,
) -> Result<()> {
    let mut request =
        ours(RTM_NEWROUTE, key).put(RTA_OIF, device).nest(RTA_METRICS, |it| it.put(RTAX_MTU, attributes.mtu));
    if let Some(source) = attributes.source {
        request = request.ip(RTA_PREFSRC, source);
    }
    netlink.change(request.flags((libc::NLM_F_CREATE | libc::NLM_F_REPLACE) as u16))
}

pub(super) fn delete_ours(netlink: &mut Netlink, key: RouteKey) -> Result<()> {
    unless(&[Errno::ESRCH], netlink.change(ours(RTM_DELROUTE, key))).map(drop)
}
