//! The agent's own device, which gives the node's packets for Services a route and an egress hook.
//!
//! It is one end of a veth pair, since every kernel that runs pods has veth. Nothing crosses the pair.

use std::fs;

use anyhow::{Context, Result, bail};
use libc::{
    IFLA_ADDRESS, IFLA_IFALIAS, IFLA_IFNAME, IFLA_INFO_DATA, IFLA_INFO_KIND, IFLA_LINKINFO, IFLA_MASTER,
    IFLA_MTU, RTM_NEWLINK, RTM_SETLINK,
};
use tracing::info;

use super::{
    links::{self, Device, IFLA_INET6_ADDR_GEN_MODE, LinkHeader},
    netlink::{self, Netlink, Request},
};

pub(super) const NAME: &str = "viplane0";
const PEER_NAME: &str = "viplane1";
const MAC: [u8; 6] = *b"\x02vipl\x00";
const PEER_MAC: [u8; 6] = *b"\x02vipl\x01";
const MTU: u32 = 65_535;

const VETH_INFO_PEER: u16 = 1;
const IN6_ADDR_GEN_MODE_NONE: u8 = 1;
const MANAGED_FLAGS: u32 = (libc::IFF_UP | libc::IFF_NOARP | libc::IFF_MULTICAST) as u32;
const WANTED_FLAGS: u32 = (libc::IFF_UP | libc::IFF_NOARP) as u32;

pub(super) fn is(device: &Device) -> bool {
    device.name == NAME && device.kind == "veth"
}

pub(super) fn find(netlink: &mut Netlink) -> netlink::Result<Option<Device>> {
    Ok(links::by_name(netlink, NAME)?.filter(is))
}

/// Returns the device's index, which changes if someone deletes it.
pub(super) fn ensure(netlink: &mut Netlink) -> Result<u32> {
    let device = match links::by_name(netlink, NAME)? {
        Some(device) if !is(&device) => {
            bail!("a device named {NAME} already exists, and viplane did not create it: rename it")
        }
        Some(device) if device.peer_namespace.is_none() => Ok(device),
        Some(split_pair) => links::delete(netlink, split_pair.index).and_then(|()| create(netlink)),
        None => create(netlink),
    }
    .with_context(|| format!("cannot create the veth pair {NAME} and {PEER_NAME}"))?;
    repair(netlink, &device).with_context(|| format!("cannot set up {NAME}"))?;
    enable_ipv6();
    Ok(device.index)
}

/// Turns IPv6 on for the device, on a node that has it but keeps it from new devices.
fn enable_ipv6() {
    let path = |device| format!("/proc/sys/net/ipv6/conf/{device}/disable_ipv6");
    let has_value = |device, value| fs::read_to_string(path(device)).is_ok_and(|text| text.trim() == value);
    // `sysctl::faults` reports a failure if IPv6 is in use.
    if has_value(NAME, "1") && has_value("lo", "0") && fs::write(path(NAME), "0").is_ok() {
        info!("set sysctl net.ipv6.conf.{NAME}.disable_ipv6 to 0 (was 1)");
    }
}

fn create(netlink: &mut Netlink) -> netlink::Result<Device> {
    let end = |request: Request, name, mac| {
        request.text(IFLA_IFNAME, name).put(IFLA_ADDRESS, mac).put(IFLA_MTU, MTU)
    };
    let peer = |it: Request| end(it.raw(bytemuck::bytes_of(&LinkHeader::default())), PEER_NAME, PEER_MAC);
    let request = end(links::request(RTM_NEWLINK, 0), NAME, MAC).nest(IFLA_LINKINFO, |it| {
        it.text(IFLA_INFO_KIND, "veth").nest(IFLA_INFO_DATA, |it| it.nest(VETH_INFO_PEER, peer))
    });
    netlink.change(request.flags((libc::NLM_F_CREATE | libc::NLM_F_EXCL) as u16))?;
    info!("created the device {NAME}");
    find(netlink)?.ok_or(nix::errno::Errno::ENODEV.into())
}

fn repair(netlink: &mut Netlink, device: &Device) -> netlink::Result<()> {
    if let Some(peer) = links::peer(netlink, device)? {
        repair_end(netlink, &peer, PEER_MAC)?;
    }
    repair_end(netlink, device, MAC)
}

fn repair_end(netlink: &mut Netlink, end: &Device, mac: [u8; 6]) -> netlink::Result<()> {
    // This comes first, or the device would take a link-local address and solicit routers.
    if end.ipv6_address_generation.is_some_and(|mode| mode != IN6_ADDR_GEN_MODE_NONE) {
        links::set_for_family(netlink, end.index, libc::AF_INET6, |it| {
            it.put(IFLA_INET6_ADDR_GEN_MODE, IN6_ADDR_GEN_MODE_NONE)
        })?;
    }
    if (end.flags & MANAGED_FLAGS, end.mtu, end.mac, end.master) == (WANTED_FLAGS, MTU, mac, None) {
        return Ok(());
    }
    let header =
        LinkHeader { index: end.index, flags: WANTED_FLAGS, change: MANAGED_FLAGS, ..LinkHeader::default() };
    netlink.change(
        Request::new(RTM_SETLINK, header).put(IFLA_MTU, MTU).put(IFLA_ADDRESS, mac).put(IFLA_MASTER, 0_u32),
    )
}

/// Keeps a line of text on the device, where it outlives the agent.
pub(super) fn set_alias(netlink: &mut Netlink, alias: &str) -> Result<()> {
    let index = ensure(netlink)?;
    Ok(netlink.change(links::request(RTM_SETLINK, index).text(IFLA_IFALIAS, alias))?)
}

/// Deletes the pair, and with it the routes through it.
pub(super) fn remove(netlink: &mut Netlink) -> Result<()> {
    match find(netlink)? {
        Some(device) => links::delete(netlink, device.index).with_context(|| format!("cannot delete {NAME}")),
        None => Ok(()),
    }
}
