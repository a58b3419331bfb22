//! A small blocking netlink client.
//!
//! Replies are not decoded into typed messages: callers pick out the few attributes they need. An
//! attribute that a newer kernel adds or extends can therefore never make a device unreadable.

use std::{fmt, io, iter, net::IpAddr};

use bytemuck::{Pod, Zeroable};
use nix::{
    errno::Errno,
    sys::socket::{setsockopt, sockopt::SndBufForce},
};
use rtnetlink::{
    packet_core::{
        NLA_F_NESTED, NLA_TYPE_MASK, NLM_F_ACK, NLM_F_ACK_TLVS, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST,
        NLMSG_DONE, NLMSG_ERROR,
    },
    sys::{Socket, protocols},
};

/// The kernel fills at most 32 KiB per read, unless one message needs more.
pub(crate) const READ_SIZE: usize = 64 * 1024;
const DUMP_ATTEMPTS: usize = 16;
const NLMSGERR_ATTR_MSG: u16 = 1;

/// A refusal by the kernel, with its explanation if it gave one.
#[derive(Debug)]
pub(crate) struct Error {
    pub errno: Errno,
    detail: Option<String>,
}

pub(crate) type Result<T> = std::result::Result<T, Error>;

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.errno.desc())?;
        match &self.detail {
            Some(detail) => write!(f, " ({detail})"),
            None if self.errno == Errno::EPERM => f.write_str(" (run as root, or with CAP_NET_ADMIN)"),
            None => Ok(()),
        }
    }
}

impl std::error::Error for Error {}

impl From<Errno> for Error {
    fn from(errno: Errno) -> Self {
        Self { errno, detail: None }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        error.raw_os_error().map_or(Errno::EIO, Errno::from_raw).into()
    }
}

/// Turns the errors that mean "nothing there" or "already so" into `None`.
pub(crate) fn unless<T>(harmless: &[Errno], result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if harmless.contains(&error.errno) => Ok(None),
        other => other.map(Some),
    }
}

/// `struct nlmsghdr`.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub(crate) struct Header {
    length: u32,
    pub kind: u16,
    pub flags: u16,
    sequence: u32,
    port: u32,
}

/// Splits a payload into its fixed header and its attributes.
pub(crate) fn split<H: Pod>(payload: &[u8]) -> Option<(H, Attributes<'_>)> {
    let (header, rest) = payload.split_at_checked(size_of::<H>())?;
    Some((bytemuck::pod_read_unaligned(header), Attributes(rest)))
}

/// Walks records that start with their own length and are padded to four bytes.
pub(crate) fn records<H: Pod>(mut rest: &[u8], length: fn(&H) -> usize) -> impl Iterator<Item = (H, &[u8])> {
    iter::from_fn(move || {
        let (header, _) = split::<H>(rest)?;
        let payload = rest.get(size_of::<H>()..length(&header))?;
        rest = rest.get(length(&header).next_multiple_of(4)..).unwrap_or_default();
        Some((header, payload))
    })
}

/// The messages of one datagram.
pub(crate) fn messages(datagram: &[u8]) -> impl Iterator<Item = (Header, &[u8])> {
    records(datagram, |header: &Header| header.length as usize)
}

/// A run of attributes.
#[derive(Clone, Copy, Default)]
pub(crate) struct Attributes<'a>(pub &'a [u8]);

impl<'a> Attributes<'a> {
    pub fn iter(self) -> impl Iterator<Item = (u16, &'a [u8])> {
        records(self.0, |&[length, _]: &[u16; 2]| length.into())
            .map(|([_, kind], value)| (kind & NLA_TYPE_MASK, value))
    }

    pub fn bytes(self, kind: u16) -> Option<&'a [u8]> {
        self.iter().find_map(|(found, value)| (found == kind).then_some(value))
    }

    pub fn get<T: Pod>(self, kind: u16) -> Option<T> {
        bytemuck::try_pod_read_unaligned(self.bytes(kind)?).ok()
    }

    pub fn nested(self, kind: u16) -> Self {
        Self(self.bytes(kind).unwrap_or_default())
    }

    pub fn text(self, kind: u16) -> Option<String> {
        let text = self.bytes(kind)?.split(|&byte| byte == 0).next()?;
        Some(String::from_utf8_lossy(text).into_owned())
    }

    pub fn ip(self, kind: u16) -> Option<IpAddr> {
        self.get::<[u8; 4]>(kind).map(IpAddr::from).or_else(|| self.get::<[u8; 16]>(kind).map(IpAddr::from))
    }
}

/// The address family of `ip`, as headers carry it.
pub(crate) fn family(ip: IpAddr) -> u8 {
    (if ip.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 }) as u8
}

/// An address in a field of 16 bytes, of which IPv4 uses the first four.
pub(crate) fn padded(ip: IpAddr) -> [u8; 16] {
    match ip {
        IpAddr::V4(ip) => (u128::from(ip.to_bits()) << 96).to_be_bytes(),
        IpAddr::V6(ip) => ip.octets(),
    }
}

/// A request under construction.
pub(crate) struct Request {
    kind: u16,
    flags: u16,
    payload: Vec<u8>,
}

impl Request {
    pub fn new(kind: u16, header: impl Pod) -> Self {
        Self { kind, flags: 0, payload: bytemuck::bytes_of(&header).to_vec() }
    }

    pub fn flags(self, flags: u16) -> Self {
        Self { flags, ..self }
    }

    pub fn put(self, kind: u16, value: impl Pod) -> Self {
        self.nest_as(kind, |request| request.raw(bytemuck::bytes_of(&value)))
    }

    pub fn text(self, kind: u16, text: &str) -> Self {
        self.nest_as(kind, |request| request.raw(text.as_bytes()).raw(&[0]))
    }

    pub fn ip(self, kind: u16, ip: IpAddr) -> Self {
        match ip {
            IpAddr::V4(ip) => self.put(kind, ip.octets()),
            IpAddr::V6(ip) => self.put(kind, ip.octets()),
        }
    }

    pub fn nest(self, kind: u16, fill: impl FnOnce(Self) -> Self) -> Self {
        self.nest_as(kind | NLA_F_NESTED, fill)
    }

    pub fn bytes(self, kind: u16, bytes: &[u8]) -> Self {
        self.nest_as(kind, |request| request.raw(bytes))
    }

    pub fn raw(mut self, bytes: &[u8]) -> Self {
        self.payload.extend_from_slice(bytes);
        self
    }

    /// Appends the whole message to `datagram`.
    fn write_to(&self, datagram: &mut Vec<u8>, flags: u16, sequence: u32) {
        let length = (size_of::<Header>() + self.payload.len()) as u32;
        let flags = NLM_F_REQUEST | self.flags | flags;
        datagram.extend(bytemuck::bytes_of(&Header { length, kind: self.kind, flags, sequence, port: 0 }));
        datagram.extend(&self.payload);
    }

    fn nest_as(self, kind: u16, fill: impl FnOnce(Self) -> Self) -> Self {
        let start = self.payload.len();
        let mut request = fill(self.raw(&[0; 4]));
        let end = request.payload.len();
        request.payload[start..start + 4].copy_from_slice(bytemuck::bytes_of(&[(end - start) as u16, kind]));
        request.payload.resize(end.next_multiple_of(4), 0);
        request
    }
}

/// `struct genlmsghdr`, which starts every generic netlink payload.
pub(crate) type GenericHeader = [u8; 4];

/// A generic netlink family that the kernel has.
#[derive(Clone, Copy)]
pub(crate) struct GenericFamily(u16);

impl GenericFamily {
    pub fn request(self, command: u8) -> Request {
        Request::new(self.0, [command, 1, 0, 0])
    }
}

/// A socket for requests.
pub(crate) struct Netlink {
    socket: Socket,
    sequence: u32,
    buffer: Vec<u8>,
}

impl Netlink {
    /// A socket for devices, addresses, routes and traffic control.
    pub(crate) fn route() -> Result<Self> {
        Self::open(protocols::NETLINK_ROUTE)
    }

    pub(crate) fn netfilter() -> Result<Self> {
        Self::open(protocols::NETLINK_NETFILTER)
    }

    /// A socket for the generic netlink family `name`, if this kernel has it.
    pub(crate) fn generic(name: &str) -> Result<Option<(Self, GenericFamily)>> {
        let mut netlink = Self::open(protocols::NETLINK_GENERIC)?;
        let request = GenericFamily(libc::GENL_ID_CTRL as u16)
            .request(libc::CTRL_CMD_GETFAMILY as u8)
            .text(libc::CTRL_ATTR_FAMILY_NAME as u16, name);
        let parse = |reply: &[u8]| split::<GenericHeader>(reply)?.1.get(libc::CTRL_ATTR_FAMILY_ID as u16);
        let id = unless(&[Errno::ENOENT], netlink.get(request, parse))?;
        Ok(id.map(|id| (netlink, GenericFamily(id))))
    }

    pub(super) fn open(protocol: isize) -> Result<Self> {
        let mut socket = Socket::new(protocol)?;
        socket.bind_auto()?;
        socket.set_cap_ack(true)?;
        socket.set_ext_ack(true)?;
        // Without this the kernel ignores the filters in a dump request.
        socket.set_netlink_get_strict_chk(true)?;
        Ok(Self { socket, sequence: 0, buffer: Vec::with_capacity(READ_SIZE) })
    }

    /// Makes a change.
    pub(crate) fn change(&mut self, request: Request) -> Result<()> {
        self.exchange(&request, NLM_F_ACK, |_| ()).map(drop)
    }

    /// Sends changes in one datagram, as a transaction of nftables must be. Returns the first refusal.
    pub(crate) fn change_all(&mut self, requests: impl IntoIterator<Item = Request>) -> Result<()> {
        self.sequence = self.sequence.wrapping_add(1);
        let mut datagram = Vec::new();
        for request in requests {
            request.write_to(&mut datagram, 0, self.sequence);
        }
        // In a user namespace the buffer cannot be enlarged, and only a small datagram fits.
        let _ = setsockopt(&self.socket, SndBufForce, &datagram.len().max(READ_SIZE));
        self.socket.send(&datagram, 0)?;

        // The kernel has dealt with all of them by now, and has answered only those that it refused.
        let mut outcome = Ok(());
        loop {
            self.buffer.clear();
            match self.socket.recv(&mut self.buffer, libc::MSG_DONTWAIT).map_err(Error::from) {
                Err(Error { errno: Errno::EAGAIN, .. }) => return outcome,
                // There were more refusals than the socket holds. The first of them are still there.
                Err(Error { errno: Errno::ENOBUFS, .. }) => {}
                Err(error) => return Err(error),
                Ok(_) => {
                    for (reply, payload) in messages(&self.buffer) {
                        outcome = outcome.and_then(|()| verdict(&reply, payload));
                    }
                }
            }
        }
    }

    /// Reads one object.
    pub(crate) fn get<T>(&mut self, request: Request, parse: impl Fn(&[u8]) -> Option<T>) -> Result<T> {
        let mut found = None;
        self.exchange(&request, NLM_F_ACK, |reply| found = parse(reply))?;
        found.ok_or_else(|| Errno::EBADMSG.into())
    }

    /// Reads a table. One that changed meanwhile may lack entries, and is read again.
    pub(crate) fn dump<T>(&mut self, request: Request, parse: impl Fn(&[u8]) -> Option<T>) -> Result<Vec<T>> {
        for _ in 0..DUMP_ATTEMPTS {
            let mut found = Vec::new();
            if self.exchange(&request, NLM_F_DUMP, |reply| found.extend(parse(reply)))? {
                return Ok(found);
            }
        }
        Err(Error { errno: Errno::EAGAIN, detail: Some("the table kept changing while it was read".into()) })
    }

    /// Hands each record of a table to `visit` as it comes. One that is added or removed meanwhile may be missed.
    pub(crate) fn scan(&mut self, request: Request, visit: impl FnMut(&[u8])) -> Result<()> {
        self.exchange(&request, NLM_F_DUMP, visit).map(drop)
    }

    /// Hands each reply to `each`, and says whether they were consistent with one another.
    fn exchange(&mut self, request: &Request, flags: u16, mut each: impl FnMut(&[u8])) -> Result<bool> {
        self.sequence = self.sequence.wrapping_add(1);
        let mut datagram = Vec::new();
        request.write_to(&mut datagram, flags, self.sequence);
        self.socket.send(&datagram, 0)?;

        let mut consistent = true;
        loop {
            self.buffer.clear();
            match self.socket.recv(&mut self.buffer, libc::MSG_TRUNC) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) => return Err(error.into()),
                Ok(length) if length > self.buffer.len() => return Err(Errno::EMSGSIZE.into()),
                Ok(_) => {}
            }
            for (reply, payload) in
                messages(&self.buffer).filter(|(reply, _)| reply.sequence == self.sequence)
            {
                consistent &= reply.flags & NLM_F_DUMP_INTR == 0;
                match reply.kind {
                    NLMSG_DONE | NLMSG_ERROR => return verdict(&reply, payload).map(|()| consistent),
                    _ => each(payload),
                }
            }
        }
    }
}

/// Reads the message that ends an exchange.
fn verdict(header: &Header, payload: &[u8]) -> Result<()> {
    let Some((code @ ..0, Attributes(rest))) = split::<i32>(payload) else {
        return Ok(());
    };
    let quoted_request = if header.kind == NLMSG_ERROR { size_of::<Header>() } else { 0 };
    let detail = rest
        .get(quoted_request..)
        .filter(|_| header.flags & NLM_F_ACK_TLVS != 0)
        .and_then(|attributes| Attributes(attributes).text(NLMSGERR_ATTR_MSG));
    Err(Error { errno: Errno::from_raw(-code), detail })
}
