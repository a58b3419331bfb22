//! The kernel's IPVS tables.

use std::net::{IpAddr, SocketAddr};

use crate::host::netlink::{self, Attributes, GenericFamily, GenericHeader, Netlink, Request, Result, split};

const CMD_SET_SERVICE: u8 = 2;
const CMD_DEL_SERVICE: u8 = 3;
const CMD_GET_SERVICE: u8 = 4;
const CMD_NEW_DEST: u8 = 5;
const CMD_SET_DEST: u8 = 6;
const CMD_DEL_DEST: u8 = 7;
const CMD_GET_DEST: u8 = 8;
const ATTR_SERVICE: u16 = 1;
const ATTR_DEST: u16 = 2;

const SVC_AF: u16 = 1;
const SVC_PROTOCOL: u16 = 2;
const SVC_ADDR: u16 = 3;
const SVC_PORT: u16 = 4;
const SVC_SCHED_NAME: u16 = 6;
const SVC_FLAGS: u16 = 7;
const SVC_TIMEOUT: u16 = 8;
const SVC_NETMASK: u16 = 9;

const DEST_ADDR: u16 = 1;
const DEST_PORT: u16 = 2;
const DEST_FWD_METHOD: u16 = 3;
const DEST_WEIGHT: u16 = 4;
const DEST_U_THRESH: u16 = 5;
const DEST_L_THRESH: u16 = 6;
const DEST_ACTIVE_CONNS: u16 = 7;
const DEST_INACT_CONNS: u16 = 8;
const DEST_ADDR_FAMILY: u16 = 11;

/// The forwarding method that leaves the packet as it is.
pub(super) const DIRECT_ROUTING: u32 = 3;

/// A virtual server that is chosen by address, not by firewall mark.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct VirtualServer {
    pub protocol: u8,
    pub address: SocketAddr,
}

/// A backend of a virtual server.
#[derive(Clone, Copy, Debug)]
pub(super) struct RealServer {
    pub address: SocketAddr,
    pub method: u32,
    pub weight: u32,
    /// Established connections.
    pub active: u32,
    /// Connections that are opening or closing, and all UDP flows.
    pub inactive: u32,
}

pub(super) struct Ipvs {
    netlink: Netlink,
    family: GenericFamily,
}

impl Ipvs {
    /// `None` on a kernel without IPVS.
    pub fn open() -> Result<Option<Self>> {
        Ok(Netlink::generic("IPVS")?.map(|(netlink, family)| Self { netlink, family }))
    }

    pub fn virtual_servers(&mut self) -> Result<Vec<VirtualServer>> {
        self.netlink.dump(self.family.request(CMD_GET_SERVICE), |payload| {
            let service = split::<GenericHeader>(payload)?.1.nested(ATTR_SERVICE);
            Some(VirtualServer {
                protocol: service.get::<u16>(SVC_PROTOCOL)? as u8,
                address: read_address(service, [SVC_AF, SVC_ADDR, SVC_PORT])?,
            })
        })
    }

    pub fn real_servers(&mut self, server: VirtualServer) -> Result<Vec<RealServer>> {
        self.netlink.dump(self.about(CMD_GET_DEST, server, |it| it), |payload| {
            let real = split::<GenericHeader>(payload)?.1.nested(ATTR_DEST);
            Some(RealServer {
                address: read_address(real, [DEST_ADDR_FAMILY, DEST_ADDR, DEST_PORT])?,
                method: real.get(DEST_FWD_METHOD)?,
                weight: real.get(DEST_WEIGHT)?,
                active: real.get(DEST_ACTIVE_CONNS)?,
                inactive: real.get(DEST_INACT_CONNS)?,
            })
        })
    }

    /// Switches to round robin without persistence, which never picks a backend of weight 0.
    pub fn schedule_plainly(&mut self, server: VirtualServer) -> Result<()> {
        let whole_address: u32 = if server.address.is_ipv4() { u32::MAX } else { 128 };
        self.netlink.change(self.about(CMD_SET_SERVICE, server, |it| {
            it.text(SVC_SCHED_NAME, "rr")
                .put(SVC_FLAGS, [0, u32::MAX])
                .put(SVC_TIMEOUT, 0_u32)
                .put(SVC_NETMASK, whole_address)
        }))
    }

    pub fn delete(&mut self, server: VirtualServer) -> Result<()> {
        self.netlink.change(self.about(CMD_DEL_SERVICE, server, |it| it))
    }

    pub fn add_real(&mut self, server: VirtualServer, real: &RealServer) -> Result<()> {
        self.change_real(CMD_NEW_DEST, server, real)
    }

    pub fn update_real(&mut self, server: VirtualServer, real: &RealServer) -> Result<()> {
        self.change_real(CMD_SET_DEST, server, real)
    }

    pub fn delete_real(&mut self, server: VirtualServer, real: &RealServer) -> Result<()> {
        self.change_real(CMD_DEL_DEST, server, real)
    }

    fn change_real(&mut self, command: u8, server: VirtualServer, real: &RealServer) -> Result<()> {
        self.netlink.change(self.about(command, server, |it| it).nest(ATTR_DEST, |it| {
            put_address(it, [DEST_ADDR_FAMILY, DEST_ADDR, DEST_PORT], real.address)
                .put(DEST_FWD_METHOD, real.method)
                .put(DEST_WEIGHT, real.weight)
                .put(DEST_U_THRESH, 0_u32)
                .put(DEST_L_THRESH, 0_u32)
        }))
    }

    fn about(&self, command: u8, server: VirtualServer, more: impl FnOnce(Request) -> Request) -> Request {
        self.family.request(command).nest(ATTR_SERVICE, |it| {
            let named = put_address(it, [SVC_AF, SVC_ADDR, SVC_PORT], server.address);
            more(named.put(SVC_PROTOCOL, u16::from(server.protocol)))
        })
    }
}

/// IPVS gives every address 16 bytes, of which IPv4 uses the first four.
fn read_address(attributes: Attributes<'_>, [family, ip, port]: [u16; 3]) -> Option<SocketAddr> {
    let bytes @ [a, b, c, d, ..] = attributes.get::<[u8; 16]>(ip)?;
    let ipv4 = attributes.get::<u16>(family)? == libc::AF_INET as u16;
    let ip = if ipv4 { IpAddr::from([a, b, c, d]) } else { IpAddr::from(bytes) };
    Some(SocketAddr::new(ip, u16::from_be(attributes.get(port)?)))
}

fn put_address(request: Request, [family, ip, port]: [u16; 3], address: SocketAddr) -> Request {
    request
        .put(family, u16::from(netlink::family(address.ip())))
        .put(ip, netlink::padded(address.ip()))
        .put(port, address.port().to_be())
}
