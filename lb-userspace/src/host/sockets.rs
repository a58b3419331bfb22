//! The node's own connected sockets. They are listed from `/proc`, which needs no module.

use std::{
    fs, io,
    net::{IpAddr, SocketAddr},
};

use bytemuck::{Pod, Zeroable};
use lb_common::Protocol;
use nix::errno::Errno;
use rtnetlink::sys::protocols::NETLINK_SOCK_DIAG;

use super::netlink::{self, Netlink, Request, split, unless};

/// From `linux/sock_diag.h`.
const SOCK_DIAG_BY_FAMILY: u16 = 20;
const SOCK_DESTROY: u16 = 21;
const NO_COOKIE: [u32; 2] = [u32::MAX; 2];

/// `TCP_ESTABLISHED`, `TCP_SYN_SENT`, both `TCP_FIN_WAIT`s and `TCP_CLOSE_WAIT`. A connected UDP socket has the first.
const OPEN_STATES: [u8; 5] = [1, 2, 4, 5, 8];

/// A socket that can still send or receive. Its addresses are IPv4 if its packets are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Socket {
    pub protocol: Protocol,
    pub local: SocketAddr,
    pub remote: SocketAddr,
}

/// `struct inet_diag_sockid`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct SocketId {
    ports: [u16; 2],
    addresses: [[u8; 16]; 2],
    device: u32,
    cookie: [u32; 2],
}

/// `struct inet_diag_req_v2`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct DiagRequest {
    family: u8,
    protocol: u8,
    unused: [u8; 6],
    id: SocketId,
}

/// The start of `struct inet_diag_msg`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct DiagReply {
    family: u8,
    state: u8,
    timer: [u8; 2],
    id: SocketId,
}

/// The TCP and UDP sockets that are connected.
pub(crate) fn connected() -> io::Result<Vec<Socket>> {
    let (tcp, udp, mut sockets) = (Protocol::Tcp, Protocol::Udp, Vec::new());
    for (table, protocol) in [("tcp", tcp), ("tcp6", tcp), ("udp", udp), ("udp6", udp)] {
        match fs::read_to_string(format!("/proc/thread-self/net/{table}")) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            text => sockets.extend(text?.lines().filter_map(|line| parse(line, protocol))),
        }
    }
    Ok(sockets)
}

/// Resets a TCP connection as `ss --kill` does, so that its owner gets an error at once.
pub(crate) fn abort(socket: &Socket) -> netlink::Result<()> {
    let ends = [socket.local, socket.remote];
    let id = SocketId {
        ports: ends.map(|end| end.port().to_be()),
        addresses: ends.map(|end| netlink::padded(end.ip())),
        device: 0,
        cookie: NO_COOKIE,
    };
    let (family, protocol) = (netlink::family(socket.local.ip()), socket.protocol as u8);
    let request = |kind, id| Request::new(kind, DiagRequest { family, protocol, unused: [0; 6], id });
    let mut diag = Netlink::open(NETLINK_SOCK_DIAG)?;
    // If the connection has gone, the kernel finds the socket that listens on its port. The cookie rules that out.
    let found = diag.get(request(SOCK_DIAG_BY_FAMILY, id), |reply| Some(split::<DiagReply>(reply)?.0));
    if let Some(found) = unless(&[Errno::ENOENT], found)?.filter(|it| OPEN_STATES.contains(&it.state)) {
        let destroy = request(SOCK_DESTROY, SocketId { cookie: found.id.cookie, ..id });
        unless(&[Errno::ENOENT, Errno::ESTALE], diag.change(destroy))?;
    }
    Ok(())
}

/// A line starts with a number, the local end, the far end and the state.
fn parse(line: &str, protocol: Protocol) -> Option<Socket> {
    let mut fields = line.split_whitespace().skip(1);
    let (local, remote) = (parse_end(fields.next()?)?, parse_end(fields.next()?)?);
    OPEN_STATES.contains(&u8::from_str_radix(fields.next()?, 16).ok()?).then_some(Socket {
        protocol,
        local,
        remote,
    })
}

/// An address is 32-bit words in hexadecimal, each in the processor's byte order.
fn parse_end(text: &str) -> Option<SocketAddr> {
    let (address, port) = text.split_once(':')?;
    let word = |at| u32::from_str_radix(address.get(at..at + 8)?, 16).ok().map(u32::to_ne_bytes);
    let words: Vec<_> = (0..address.len()).step_by(8).map(word).collect::<Option<_>>()?;
    let ip = match words[..] {
        [word] => IpAddr::from(word),
        _ => IpAddr::from(<[u8; 16]>::try_from(words.as_flattened()).ok()?).to_canonical(),
    };
    Some(SocketAddr::new(ip, u16::from_str_radix(port, 16).ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[cfg(target_endian = "little")]
    fn only_connected_sockets_are_listed() {
        let ends = |line| parse(line, Protocol::Udp).map(|it| format!("{} {}", it.local, it.remote));
        assert_eq!(ends("  sl  local_address rem_address   st tx_queue"), None);
        assert_eq!(ends(" 7: 0A00600A:0035 00000000:0000 07 00000000:00000000"), None);
        let plain = " 8: 0A00600A:9C40 0A00600A:0035 01 00000000:00000000";
        let mapped = " 9: 0000000000000000FFFF00000A00600A:9C40 0000000000000000FFFF00000A00600A:0035 01";
        for line in [plain, mapped] {
            assert_eq!(ends(line).unwrap(), "10.96.0.10:40000 10.96.0.10:53");
        }
    }
}
