//! The node's own connected sockets. They are listed from `/proc`, which needs no module.

use std::{
    fs, io,
    net::{IpAddr, SocketAddr},
};

use bytemuck::{Pod, Zeroable};
use lb_common::Protocol;
use nix::errno::Errno;
use rtnetlink::sys::protocols::NETLINK_SOCK_DIAG;

use super::netlink::{self, Netlink, Request, unless};

/// From `linux/sock_diag.h`.
const SOCK_DESTROY: u16 = 21;
const NO_COOKIE: [u32; 2] = [u32::MAX; 2];

/// `TCP_ESTABLISHED`, `TCP_SYN_SENT` and `TCP_CLOSE_WAIT`. A connected UDP socket has the first.
const OPEN_STATES: [&str; 3] = ["01", "02", "08"];

/// A socket that can still send. Its addresses are IPv4 if its packets are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Socket {
    pub protocol: Protocol,
    pub local: SocketAddr,
    pub remote: SocketAddr,
}

/// `struct inet_diag_req_v2`.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
struct DiagRequest {
    family: u8,
    protocol: u8,
    extensions: u8,
    padding: u8,
    states: u32,
    ports: [u16; 2],
    addresses: [[u8; 16]; 2],
    device: u32,
    cookie: [u32; 2],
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
    let request = DiagRequest {
        family: netlink::family(socket.local.ip()),
        protocol: socket.protocol as u8,
        ports: ends.map(|end| end.port().to_be()),
        addresses: ends.map(|end| netlink::padded(end.ip())),
        cookie: NO_COOKIE,
        ..DiagRequest::default()
    };
    let aborted = Netlink::open(NETLINK_SOCK_DIAG)?.change(Request::new(SOCK_DESTROY, request));
    unless(&[Errno::ENOENT], aborted).map(drop)
}

/// A line starts with a number, the local end, the far end and the state.
fn parse(line: &str, protocol: Protocol) -> Option<Socket> {
    let mut fields = line.split_whitespace().skip(1);
    let (local, remote) = (parse_end(fields.next()?)?, parse_end(fields.next()?)?);
    OPEN_STATES.contains(&fields.next()?).then_some(Socket { protocol, local, remote })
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
