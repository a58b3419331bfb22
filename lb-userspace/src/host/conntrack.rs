//! Reading and changing single entries of the kernel's connection tracking, through ctnetlink.

use std::net::SocketAddr;

use anyhow::{Context, Result};
use lb_common::Tuple;
use nix::errno::Errno;

use super::netlink::{self, Attributes, Netlink, Request, split, unless};

// From `linux/netfilter/nfnetlink_conntrack.h`.
const MSG_CHANGE: i32 = 0;
const MSG_GET: i32 = 1;
const MSG_DELETE: i32 = 2;
const MSG_GET_STATS: i32 = 5;
const TUPLE_ORIGINAL: u16 = 1;
const TUPLE_REPLY: u16 = 2;
const STATUS: u16 = 3;
const PROTOINFO: u16 = 4;
const TIMEOUT: u16 = 7;
const ID: u16 = 12;
const ZONE: u16 = 18;
const TUPLE_IP: u16 = 1;
const TUPLE_PROTO: u16 = 2;
const TUPLE_ZONE: u16 = 3;
const IPV4_ADDRESSES: [u16; 2] = [1, 2];
const IPV6_ADDRESSES: [u16; 2] = [3, 4];
const PROTO_NUMBER: u16 = 1;
const PROTO_PORTS: [u16; 2] = [2, 3];
const PROTOINFO_TCP: u16 = 1;
const TCP_STATE: u16 = 1;
const TCP_FLAGS_ORIGINAL: u16 = 4;
const TCP_FLAGS_REPLY: u16 = 5;

// From `linux/netfilter/nf_conntrack_tcp.h`.
const FLAG_CLOSE_INIT: u8 = 0x04;
const FLAG_DATA_UNACKNOWLEDGED: u8 = 0x10;

bitflags::bitflags! {
    /// An entry's `IPS_*` bits.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct Status: u32 {
        /// A TCP handshake is complete, or a UDP flow has become a stream. A full table never evicts such an entry.
        const ASSURED = 1 << 2;
        const SNAT = 1 << 4;
        const DNAT = 1 << 5;
    }
}

/// Those of conntrack's TCP states that last.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TcpState {
    Established = 3,
    /// One end's FIN has been acknowledged.
    CloseWait = 5,
    /// After a reset.
    Close = 8,
}

/// What finds an entry.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Key {
    /// The tuple of either direction.
    pub tuple: Tuple,
    pub zone: u16,
}

/// An entry for TCP, UDP or SCTP.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Entry {
    /// With the tuple of the first packet.
    pub key: Key,
    /// The tuple of an answer, before any NAT is reversed.
    pub reply: Tuple,
    pub status: Status,
    /// The whole seconds until it expires.
    pub timeout: u32,
    pub tcp_state: Option<TcpState>,
    /// Whether conntrack has seen TCP data, and not its acknowledgement.
    pub has_unacknowledged_data: bool,
    /// Tells it from a later entry with the same key.
    pub id: u32,
}

/// A change to an entry. Each timeout is in seconds from now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Change {
    Timeout(u32),
    /// Do what a valid reset does. The next SYN then starts a new entry, and so meets the firewall afresh.
    Close {
        timeout: u32,
    },
    /// Take a close back.
    Reopen {
        timeout: u32,
    },
}

/// A socket to conntrack. An entry that has gone is no error to any method.
pub(crate) struct Conntrack(Netlink);

impl Conntrack {
    pub fn connect() -> Result<Self> {
        Ok(Self(Netlink::netfilter().context("cannot open a netlink socket for conntrack")?))
    }

    /// Fails unless conntrack answers. Any request makes the kernel load it, which alone tracks no packet.
    pub fn ping(&mut self) -> Result<()> {
        self.0.change(request(MSG_GET_STATS, 0)).context("conntrack does not respond to netlink requests")
    }

    /// Visits the entries that have all of `status`, in little memory.
    pub fn scan(&mut self, status: Status, mut visit: impl FnMut(Entry)) -> Result<()> {
        // The kernel refuses a filter that asks for nothing.
        let all = request(MSG_GET, 0);
        let filtered = if status.is_empty() { all } else { all.put(STATUS, status.bits().to_be()) };
        let scanned = self.0.scan(filtered, |payload| {
            if let Some(entry) = Entry::parse(payload).filter(|entry| entry.status.contains(status)) {
                visit(entry);
            }
        });
        // The error is that of a kernel without conntrack.
        unless(&[Errno::EINVAL], scanned).context("cannot read the conntrack table").map(drop)
    }

    pub fn get(&mut self, key: &Key) -> Result<Option<Entry>> {
        unless(&[Errno::ENOENT], self.0.get(key.request(MSG_GET), Entry::parse))
            .context("cannot read a conntrack entry")
    }

    pub fn change(&mut self, key: &Key, change: Change) -> Result<()> {
        let request = key.request(MSG_CHANGE);
        let request = match change {
            Change::Timeout(timeout) => request.put(TIMEOUT, timeout.to_be()),
            Change::Close { timeout } => with_state(request, TcpState::Close).put(TIMEOUT, timeout.to_be()),
            Change::Reopen { timeout } => {
                with_state(request, TcpState::Established).put(TIMEOUT, timeout.to_be())
            }
        };
        // The kernel says ETIME of an entry that is being deleted.
        unless(&[Errno::ENOENT, Errno::ETIME], self.0.change(request))
            .context("cannot change a conntrack entry")
            .map(drop)
    }

    /// Deletes the entry with this key, or with an `id` only that very entry.
    pub fn delete(&mut self, key: &Key, id: Option<u32>) -> Result<()> {
        let mut request = key.request(MSG_DELETE);
        if let Some(id) = id {
            request = request.put(ID, id);
        }
        unless(&[Errno::ENOENT], self.0.change(request)).context("cannot delete a conntrack entry").map(drop)
    }
}

/// The header is `struct nfgenmsg`.
fn request(command: i32, family: u8) -> Request {
    Request::new((libc::NFNL_SUBSYS_CTNETLINK << 8 | command) as u16, [family, 0, 0, 0])
}

fn with_state(request: Request, state: TcpState) -> Request {
    // Conntrack lets a SYN replace a closed entry only if it has seen one end begin the close.
    let flags = if state == TcpState::Close { FLAG_CLOSE_INIT } else { 0 };
    let tcp = |request: Request| {
        request.put(TCP_STATE, state as u8).put(TCP_FLAGS_ORIGINAL, [flags, FLAG_CLOSE_INIT])
    };
    request.nest(PROTOINFO, |request| request.nest(PROTOINFO_TCP, tcp))
}

impl Key {
    /// The key in the default zone.
    pub fn new(tuple: Tuple) -> Self {
        Self { tuple, zone: 0 }
    }

    fn request(&self, command: i32) -> Request {
        let source = SocketAddr::from(self.tuple.sender());
        let destination = SocketAddr::from(self.tuple.receiver());
        let kinds = if source.is_ipv4() { IPV4_ADDRESSES } else { IPV6_ADDRESSES };
        let addresses = |request: Request| request.ip(kinds[0], source.ip()).ip(kinds[1], destination.ip());
        let ports = |request: Request| {
            request
                .put(PROTO_NUMBER, self.tuple.protocol)
                .put(PROTO_PORTS[0], source.port().to_be())
                .put(PROTO_PORTS[1], destination.port().to_be())
        };
        let request = request(command, netlink::family(source.ip()))
            .nest(TUPLE_ORIGINAL, |request| request.nest(TUPLE_IP, addresses).nest(TUPLE_PROTO, ports));
        // A kernel without zones refuses the attribute, whatever its value.
        if self.zone == 0 { request } else { request.put(ZONE, self.zone.to_be()) }
    }
}

impl Entry {
    fn parse(payload: &[u8]) -> Option<Self> {
        let (_, entry) = split::<[u8; 4]>(payload)?;
        let original = entry.nested(TUPLE_ORIGINAL);
        let zone = entry.get(ZONE).or_else(|| original.get(TUPLE_ZONE)).map_or(0, u16::from_be);
        let tcp = entry.nested(PROTOINFO).nested(PROTOINFO_TCP);
        let state = tcp.get::<u8>(TCP_STATE);
        let states = [TcpState::Established, TcpState::CloseWait, TcpState::Close];
        let flags = |direction| tcp.get::<[u8; 2]>(direction).map_or(0, |[flags, _mask]| flags);
        Some(Self {
            key: Key { tuple: parse_tuple(original)?, zone },
            reply: parse_tuple(entry.nested(TUPLE_REPLY))?,
            status: Status::from_bits_truncate(u32::from_be(entry.get(STATUS)?)),
            timeout: entry.get(TIMEOUT).map_or(0, u32::from_be),
            tcp_state: states.into_iter().find(|&it| Some(it as u8) == state),
            has_unacknowledged_data: (flags(TCP_FLAGS_ORIGINAL) | flags(TCP_FLAGS_REPLY))
                & FLAG_DATA_UNACKNOWLEDGED
                != 0,
            id: entry.get(ID)?,
        })
    }
}

/// `None` for a protocol without ports.
fn parse_tuple(tuple: Attributes<'_>) -> Option<Tuple> {
    let (addresses, ports) = (tuple.nested(TUPLE_IP), tuple.nested(TUPLE_PROTO));
    let end = |side: usize| {
        let ip = addresses.ip(IPV4_ADDRESSES[side]).or_else(|| addresses.ip(IPV6_ADDRESSES[side]))?;
        Some(SocketAddr::new(ip, u16::from_be(ports.get(PROTO_PORTS[side])?)))
    };
    Some(Tuple::new(end(0)?.into(), end(1)?.into(), ports.get(PROTO_NUMBER)?))
}
