//! Telling the log when the datapath has run out of something.

use std::time::{Duration, Instant};

use lb_common::{Counters, Event, Reason};
use tracing::warn;

/// The least time between two warnings of one kind.
const QUIET: Duration = Duration::from_secs(60);

/// A counter to watch, and what it means when it moves.
type Shortage = (fn(&Counters) -> u64, &'static str);

const SHORTAGES: [Shortage; 6] = [
    (
        |it| it.drops[Reason::FlowTableFull as usize],
        "new connections were refused because the flow table is full: raise --max-flows",
    ),
    (
        |it| it.drops[Reason::OutOfMemory as usize],
        "new connections were refused because the kernel could not allocate their \
         flows: the node or the agent's cgroup is low on memory",
    ),
    (
        |it| it.drops[Reason::SnatPortsExhausted as usize],
        "new connections were refused because no source port was free: widen --snat-ports, or add backends",
    ),
    (
        |it| it.drops[Reason::NoSourceAddress as usize],
        "new connections were refused because the node has no address of their IP \
         family for SNAT: add such an address to the node",
    ),
    (
        |it| it.events[Event::AffinityFull as usize],
        "clients got no session affinity because the affinity map is full: raise --max-flows",
    ),
    (
        |it| it.events[Event::UsageFull as usize],
        "connections were not counted because the usage map is full: raise --max-flows",
    ),
];

/// For each shortage, the count at the last warning and the time of it.
pub(super) struct Alarms([(u64, Option<Instant>); SHORTAGES.len()]);

impl Alarms {
    pub fn new(totals: Counters) -> Self {
        Self(SHORTAGES.map(|(count, _)| (count(&totals), None)))
    }

    pub fn check(&mut self, totals: Counters) {
        for ((count, meaning), (told, when)) in SHORTAGES.into_iter().zip(&mut self.0) {
            let count = count(&totals);
            if count > *told && when.is_none_or(|when| when.elapsed() >= QUIET) {
                warn!("{} {meaning}", count - *told);
                (*told, *when) = (count, Some(Instant::now()));
            }
        }
    }
}
