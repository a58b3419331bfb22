//! Ending TCP connections, so that both ends hear of it.
//!
//! Each end gets a reset in the other's name. The resets join the flow where its real packets pass, so conntrack,
//! the firewall and IPsec treat them like those.

use std::{io, net::SocketAddr, thread, time::Duration};

use etherparse::PacketBuilder;
use lb_common::{
    Flow, FlowFlags, FlowKey, Protocol, Sequence, Tuple,
    control::{Injection, Target},
};
use tracing::debug;

use super::{Control, Maps};

/// How long the flows stay after their resets, which may wait for ARP before they are translated.
const DELIVERY_TIME: Duration = Duration::from_millis(100);
const TTL: u8 = 64;

impl Control {
    /// Like [`remove`](Self::remove), but first resets both ends of each TCP connection.
    pub(crate) fn close(&self, maps: &Maps, targets: &[Target]) -> io::Result<usize> {
        let mut has_sent = false;
        for target in targets {
            for mut frame in resets(maps, target)? {
                match self.inject(&mut frame) {
                    Ok(()) => has_sent = true,
                    // The client is still reset when it next sends.
                    Err(error) => debug!("cannot send a reset: {error}"),
                }
            }
        }
        if has_sent {
            thread::sleep(DELIVERY_TIME);
        }
        self.remove(targets)
    }
}

fn resets(maps: &Maps, Target { key, cookie }: &Target) -> io::Result<Vec<Vec<u8>>> {
    let entry =
        |key: &FlowKey| io::Result::Ok(maps.flow_entry(key)?.filter(|it| u64::from(it.cookie) == *cookie));
    let is_connected = |flow: &Flow| flow.state().is_open() || flow.state().is_half_closed();
    let Some(flow) = entry(key)?.filter(|flow| key.protocol() == Protocol::Tcp as u8 && is_connected(flow))
    else {
        return Ok(Vec::new());
    };
    let reply_entry = entry(&FlowKey::of(&flow.becomes))?.or(entry(&FlowKey::of(&flow.middle_tuple(key)))?);
    let (client, backend) = (flow.sequence, reply_entry.unwrap_or_default().sequence);

    let mut frames = Vec::new();
    let (to_client, to_backend) = ways(key, &flow);
    for ((tuple, injection), sender, receiver) in
        [(to_client, backend, client), (to_backend, client, backend)]
    {
        for number in expected_numbers(sender, receiver) {
            frames.push(frame(&tuple, number, injection)?);
        }
    }
    Ok(frames)
}

/// The tuple that a reset is given, and where it joins its flow.
type Way = (Tuple, Injection);

/// The ways to the client and to the backend.
fn ways(key: &FlowKey, flow: &Flow) -> (Way, Way) {
    use Injection::{Receive, Transmit};
    let (original, post_dnat) = (key.tuple(flow.flipped != 0), flow.middle_tuple(key));
    let has_left_the_node = flow.becomes.ports.source.number() != 0;
    let at_backend = if has_left_the_node { flow.becomes } else { post_dnat };
    match flow.flags {
        flags if flags.has(FlowFlags::DSR) => ((original.reversed(), Transmit), (original, Transmit)),
        flags if flags.has(FlowFlags::EDGE) => ((at_backend.reversed(), Transmit), (original, Transmit)),
        flags if flags.has(FlowFlags::OUTBOUND) => ((original.reversed(), Receive), (original, Transmit)),
        flags if flags.has(FlowFlags::NETFILTER) => ((at_backend.reversed(), Receive), (original, Receive)),
        _ => ((post_dnat.reversed(), Receive), (post_dnat, Receive)),
    }
}

/// A receiver accepts a reset only with the sequence number that it expects next (RFC 5961, 3.2).
///
/// That is the end of what it was sent, or what it has acknowledged if the rest was lost.
fn expected_numbers(sender: Sequence, receiver: Sequence) -> Vec<u32> {
    let mut numbers = Vec::new();
    numbers.extend((sender.known != 0).then_some(sender.end));
    numbers.extend((receiver.known != 0).then_some(receiver.acknowledged));
    numbers.dedup();
    numbers
}

fn frame(tuple: &Tuple, sequence: u32, injection: Injection) -> io::Result<Vec<u8>> {
    let link = PacketBuilder::ethernet2([injection as u8, 0, 0, 0, 0, 0], [0; 6]);
    let (from, to) = (SocketAddr::from(tuple.sender()), SocketAddr::from(tuple.receiver()));
    let network = match (from, to) {
        (SocketAddr::V4(from), SocketAddr::V4(to)) => link.ipv4(from.ip().octets(), to.ip().octets(), TTL),
        (SocketAddr::V6(from), SocketAddr::V6(to)) => link.ipv6(from.ip().octets(), to.ip().octets(), TTL),
        _ => return Err(io::Error::other(format!("{from} and {to} are of different IP families"))),
    };
    let mut frame = Vec::new();
    network
        .tcp(from.port(), to.port(), sequence, 0)
        .rst()
        .write(&mut frame, &[])
        .map_err(io::Error::other)?;
    Ok(frame)
}
