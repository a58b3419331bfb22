//! Local routes that keep an address of `kube-ipvs0` on the node, but stop new sockets from using it as their source.
//!
//! A socket that connects to an address of the node gets that same address as its source, unless the local route
//! names another. Such a socket breaks when the address is removed.

use std::{collections::HashSet, net::IpAddr};

use ipnet::IpNet;
use libc::{
    RT_TABLE_LOCAL, RTA_DST, RTA_OIF, RTA_PREFSRC, RTM_DELROUTE, RTM_GETROUTE, RTM_NEWROUTE, RTN_LOCAL,
    RTPROT_KERNEL,
};
use nix::errno::Errno;

use super::{
    addresses::{self, InterfaceAddress},
    cache::NetlinkCache,
    links::KUBE_IPVS_DEVICE,
    netlink::{Netlink, Request, Result, split, unless},
    routes::{self, OUR_PROTOCOL, Route, RouteHeader},
};

const LOOPBACK: u32 = lb_common::LOOPBACK_IFINDEX;

/// Gives new connections to these `addresses` of `device` the source that they would have without that device.
pub(crate) fn add(
    netlink: &mut Netlink,
    cache: &NetlinkCache,
    device: u32,
    addresses: &[InterfaceAddress],
) -> Result<()> {
    let (present, mut others) = (ours(netlink)?, routes::all(netlink)?);
    // The kernel lists the best of equal routes first, and the sort keeps that order.
    others.retain(|route| route.general && !route.ours && !route.refuses);
    others.sort_by_key(|route| std::cmp::Reverse(route.destination.prefix_len()));
    let sources: Vec<_> =
        cache.addresses.iter().filter(|it| it.index != device && it.is_preferred_source()).collect();
    for address in addresses.iter().filter(|address| !present.contains(&address.ip())) {
        let ip = address.ip();
        let cover = others.iter().find(|route| route.destination.contains(&ip));
        let Some(source) = usual_source(&sources, ip, cover) else { continue };
        // Without NLM_F_APPEND, an IPv4 route goes before the kernel's own.
        let route = request(RTM_NEWROUTE, ip, OUR_PROTOCOL, LOOPBACK).ip(RTA_PREFSRC, source);
        netlink.change(route.flags(libc::NLM_F_CREATE as u16))?;
        // In IPv6, the kernel's own has a metric that no other route may have.
        if ip.is_ipv6() {
            delete_route(netlink, ip, RTPROT_KERNEL, device)?;
        }
    }
    Ok(())
}

/// Deletes the route of an address that the node no longer holds.
pub(crate) fn delete(netlink: &mut Netlink, ip: IpAddr) -> Result<()> {
    delete_route(netlink, ip, OUR_PROTOCOL, LOOPBACK)
}

/// Deletes every such route, and has the kernel put back its own for the addresses that `kube-ipvs0` still has.
pub(crate) fn delete_all(netlink: &mut Netlink) -> Result<()> {
    let routed = ours(netlink)?;
    let device = nix::net::if_::if_nametoindex(KUBE_IPVS_DEVICE).ok();
    for address in addresses::all(netlink)?.into_iter().filter(|address| Some(address.index) == device) {
        // Only the kernel can make its route, and it does so for a new address. Ours serves in between.
        if address.ip().is_ipv6() && routed.contains(&address.ip()) {
            addresses::delete(netlink, &address)?;
            addresses::add(netlink, &address)?;
        }
    }
    routed.into_iter().try_for_each(|ip| delete(netlink, ip))
}

/// The source that `cover` gives. Where no route covers the address, any other address of the node will do.
fn usual_source(sources: &[&InterfaceAddress], ip: IpAddr, cover: Option<&Route>) -> Option<IpAddr> {
    let candidates = sources.iter().copied().filter(|it| it.ip().is_ipv4() == ip.is_ipv4());
    let is_on_route = |it: &InterfaceAddress| cover.is_some_and(|route| route.devices.contains(&it.index));
    let best = candidates.min_by_key(|it| !is_on_route(it)).map(InterfaceAddress::ip);
    cover.and_then(|route| route.attributes.source).or(best)
}

/// The addresses that have such a route.
fn ours(netlink: &mut Netlink) -> Result<HashSet<IpAddr>> {
    let found = netlink.dump(Request::new(RTM_GETROUTE, RouteHeader::default()), |payload| {
        let (header, attributes) = split::<RouteHeader>(payload)?;
        attributes.ip(RTA_DST).filter(|_| header.kind == RTN_LOCAL && header.protocol == OUR_PROTOCOL)
    })?;
    Ok(found.into_iter().collect())
}

fn delete_route(netlink: &mut Netlink, ip: IpAddr, protocol: u8, device: u32) -> Result<()> {
    unless(&[Errno::ESRCH], netlink.change(request(RTM_DELROUTE, ip, protocol, device))).map(drop)
}

fn request(kind: u16, ip: IpAddr, protocol: u8, device: u32) -> Request {
    let header = RouteHeader {
        table: RT_TABLE_LOCAL,
        protocol,
        scope: libc::RT_SCOPE_HOST,
        kind: RTN_LOCAL,
        ..RouteHeader::default()
    };
    routes::about(kind, IpNet::from(ip), header).put(RTA_OIF, device)
}
