//! Addresses as the kernel describes them.

use std::{collections::BTreeSet, net::IpAddr};

use bytemuck::{Pod, Zeroable};
use ipnet::IpNet;
use libc::{IFA_ADDRESS, IFA_LOCAL, RTM_DELADDR, RTM_GETADDR, RTM_NEWADDR};
use nix::errno::Errno;

use super::netlink::{self, Netlink, Request, Result, split, unless};

/// `struct ifaddrmsg`.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub(super) struct AddressHeader {
    family: u8,
    prefix_length: u8,
    flags: u8,
    scope: u8,
    pub index: u32,
}

/// An address on a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct InterfaceAddress {
    pub net: IpNet,
    pub index: u32,
    pub scope: u8,
    /// The first eight `IFA_F_*` flags.
    pub flags: u8,
}

impl InterfaceAddress {
    /// Whether the kernel would choose it as a socket's source.
    pub fn is_preferred_source(&self) -> bool {
        self.is_global() && !self.has(libc::IFA_F_TENTATIVE | libc::IFA_F_DADFAILED | libc::IFA_F_DEPRECATED)
    }

    pub fn ip(&self) -> IpAddr {
        self.net.addr()
    }

    /// Whether it means something beyond its own link.
    pub fn is_global(&self) -> bool {
        self.scope < libc::RT_SCOPE_LINK && !matches!(self.ip(), IpAddr::V4(ip) if ip.is_link_local())
    }

    /// Whether it stands in a subnet, rather than alone.
    pub fn has_subnet(&self) -> bool {
        self.net.prefix_len() < self.net.max_prefix_len()
    }

    pub fn has(&self, flags: u32) -> bool {
        u32::from(self.flags) & flags != 0
    }

    fn parse(payload: &[u8]) -> Option<Self> {
        let (header, attributes) = split::<AddressHeader>(payload)?;
        // Where both are present, IFA_ADDRESS is the far end of a point-to-point link.
        let ip = attributes.ip(IFA_LOCAL).or_else(|| attributes.ip(IFA_ADDRESS))?;
        let net = IpNet::new(ip, header.prefix_length).ok()?;
        Some(Self { net, index: header.index, scope: header.scope, flags: header.flags })
    }

    fn request(&self, kind: u16) -> Request {
        let Self { net, index, scope, flags } = *self;
        let family = netlink::family(self.ip());
        Request::new(kind, AddressHeader { family, prefix_length: net.prefix_len(), flags, scope, index })
            .ip(IFA_LOCAL, self.ip())
    }
}

/// Every address, each device's in the kernel's order of preference.
pub(super) fn all(netlink: &mut Netlink) -> Result<Vec<InterfaceAddress>> {
    netlink.dump(Request::new(RTM_GETADDR, AddressHeader::default()), InterfaceAddress::parse)
}

pub(super) fn add(netlink: &mut Netlink, address: &InterfaceAddress) -> Result<()> {
    let request = address.request(RTM_NEWADDR).flags(libc::NLM_F_CREATE as u16);
    unless(&[Errno::EEXIST], netlink.change(request)).map(drop)
}

pub(crate) fn delete(netlink: &mut Netlink, address: &InterfaceAddress) -> Result<()> {
    unless(&[Errno::EADDRNOTAVAIL, Errno::ENODEV], netlink.change(address.request(RTM_DELADDR))).map(drop)
}

/// The node's addresses, but for those that IPVS mode has put on its device.
pub(crate) fn held() -> nix::Result<BTreeSet<IpAddr>> {
    let held = nix::ifaddrs::getifaddrs()?;
    let held = held.filter(|it| it.interface_name != super::links::KUBE_IPVS_DEVICE);
    let ip = |address: nix::sys::socket::SockaddrStorage| {
        let ipv6 = address.as_sockaddr_in6().map(|it| it.ip().into());
        address.as_sockaddr_in().map(|it| it.ip().into()).or(ipv6)
    };
    Ok(held.filter_map(|it| ip(it.address?)).collect())
}
