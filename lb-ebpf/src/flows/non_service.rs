//! Fingerprints of connections that are no Service's, so that flows keep off their tuples.
//!
//! There is no room to track every connection on the node, and conntrack is out of reach. So each leaves a
//! fingerprint in a fixed array, where a later one may overwrite it. A connection that is in use soon puts it back.

use lb_common::{AddressFlags, FlowKey, Protocol, SECOND, fingerprint, hash};

use super::entry::Key;
use crate::proto::Signals;
use crate::state::maps::NON_SERVICE;
use crate::state::packet_info::PacketInfo;
use crate::sys::{Shared, subprogram};

/// For how many seconds a datagram may be answered, as in conntrack.
const REPLY_WINDOW: u64 = 30;

/// A connection is worth a transit flow from this many packets after its SYN. Shorter ones would not repay it.
const LASTING: u64 = 6;
/// In place of that count: either end has begun to close the connection.
const CLOSING: u64 = 7;

/// | Bits, from the top | Meaning |
/// | --- | --- |
/// | 47 | A key's hash |
/// | 1 | For UDP, the direction that asks |
/// | 3 | How many packets have come in, up to [`LASTING`], or [`CLOSING`] |
/// | 13 | The second of the last packet, or for UDP of the last that asked |
#[derive(Clone, Copy, PartialEq, Eq)]
struct Fingerprint(u64);

impl Fingerprint {
    const ASKER: u64 = 1 << 16;
    const COUNT_SHIFT: u32 = 13;
    const SECONDS: u64 = (1 << Self::COUNT_SHIFT) - 1;
    const COUNT: u64 = CLOSING << Self::COUNT_SHIFT;

    #[inline(always)]
    const fn is_of(self, hash: u64) -> bool {
        fingerprint::matches(self.0, hash)
    }

    #[inline(always)]
    const fn count(self) -> u64 {
        (self.0 & Self::COUNT) >> Self::COUNT_SHIFT
    }

    #[inline(always)]
    const fn with_count(self, count: u64) -> Self {
        Self(self.0 & !Self::COUNT | count << Self::COUNT_SHIFT)
    }

    /// Whether a datagram with this hash and direction answers one that the other end has lately sent.
    #[inline(always)]
    fn is_answered_by(self, hash: u64, flipped: bool, second: u64) -> bool {
        let asker_is_flipped = self.0 & Self::ASKER != 0;
        // The clock of the CPU that left the fingerprint may be a tick ahead.
        let age = second.wrapping_add(1).wrapping_sub(self.0) & Self::SECONDS;
        self.is_of(hash) && asker_is_flipped != flipped && age <= REPLY_WINDOW + 1
    }

    /// What a slot that holds this is to hold after a packet with this key and hash. The packet is not counted.
    #[inline(always)]
    fn after(self, key: &Key, hash: u64, second: u64) -> Self {
        let is_udp = key.flow.protocol() == Protocol::Udp as u8;
        if is_udp && self.is_answered_by(hash, key.flipped, second) {
            return self;
        }
        let asker = if is_udp && key.flipped { Self::ASKER } else { 0 };
        let count = if self.is_of(hash) { self.0 & Self::COUNT } else { 0 };
        Self(fingerprint::of(hash) | asker | count | second & Self::SECONDS)
    }
}

#[inline(always)]
fn slot(hash: u64) -> Option<Shared<u64>> {
    NON_SERVICE.get(fingerprint::slot(hash))
}

/// Notes that a connection has sent a packet with this key. Returns the fingerprint, if that has changed.
#[inline(always)]
fn update(key: &Key, now: u64, count: impl FnOnce(u64) -> u64) -> Option<Fingerprint> {
    let hash = hash::flow(&key.flow);
    let slot = slot(hash)?;
    let old = Fingerprint(slot.read());
    let new = old.after(key, hash, now / SECOND);
    let new = new.with_count(count(new.count()));
    // Writing only a change keeps the cache line shared between CPUs.
    (new != old).then(|| slot.write(new.0)).map(|()| new)
}

/// Notes that a connection has sent a packet with this key.
#[inline(always)]
pub fn record(key: &Key, now: u64) {
    update(key, now, |count| count);
}

/// Like [`record`], for a packet that has come in. Returns whether to offer its connection a transit flow.
///
/// That is once the connection has lasted for a few packets, and then once a second.
#[inline(always)]
pub fn record_incoming(key: &Key, packet: &PacketInfo) -> bool {
    let signals = packet.headers.signals;
    let count = |count: u64| match count {
        _ if signals.has(Signals::SYN) => 0,
        _ if signals.has(Signals::FIN | Signals::RST) => CLOSING,
        LASTING.. => count,
        _ => count + 1,
    };
    update(key, packet.now, count).is_some_and(|new| new.count() == LASTING)
}

/// Whether a connection has, or has had, this tuple.
#[inline(always)]
pub fn is_in_use(key: &FlowKey) -> bool {
    let hash = hash::flow(key);
    slot(hash).is_some_and(|slot| Fingerprint(slot.read()).is_of(hash))
}

/// Whether the packet answers a datagram that was sent, perhaps by chance, from the address and port of a Service.
///
/// A resolver on the node may pick a NodePort as its source port. The answer is then addressed to that NodePort,
/// and must reach the resolver. `destination` is what the packet's destination means: no host sends from a ClusterIP.
#[inline(always)]
pub fn is_reply(packet: &PacketInfo, destination: AddressFlags) -> bool {
    packet.headers.is(Protocol::Udp)
        && !destination.contains(AddressFlags::CLUSTER_IP)
        && answers_datagram(packet)
}

subprogram!(
    fn answers_datagram(packet: &PacketInfo) -> bool {
        let mut key = Key::default();
        key.set(&packet.headers.tuple);
        let hash = hash::flow(&key.flow);
        slot(hash).is_some_and(|slot| {
            Fingerprint(slot.read()).is_answered_by(hash, key.flipped, packet.now / SECOND)
        })
    }
);
