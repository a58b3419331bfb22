//! Brings conntrack to where it would be, had it seen the packets that took the fast path.
//!
//! It has missed sequence numbers, acknowledgements and window updates. So it takes a valid reset for a doubtful
//! one, and gives an idle connection the wrong timeout. One thread closes entries as the datapath reports the end
//! of their connections. Another sweeps the whole table, for timeouts and for whatever the first has missed.

mod closer;
mod connections;
mod earlier;
mod leaks;
mod rules;
mod sweep;
mod zones;

use std::sync::mpsc;

use anyhow::{Context, Result};

pub(super) use self::earlier::record_connections;
use self::{closer::Closer, connections::Connections, leaks::Leaks, sweep::Sweep};
use super::supervisor::Supervisor;
use crate::datapath::Maps;

/// Starts both threads. The flow table must be the final one.
pub(super) fn start(maps: &Maps, supervisor: &Supervisor) -> Result<()> {
    let lease = maps.conntrack.clone().context("the BPF map `conntrack` is missing")?;
    let ended = maps.ended.as_ref().context("the ring buffer of closed connections is missing")?;
    let connections = Connections::new(maps)?;
    let leaks = if lease.get()?.has_leaks != 0 { Some(Leaks::new(maps)?) } else { None };

    let (wake_sweep, wakes) = mpsc::sync_channel(1);
    let sweep = Sweep::new(connections.clone(), maps.counters.clone(), leaks)?;
    let closer = Closer::new(connections, ended, lease, sweep.has_leaks(), sweep.zones(), wake_sweep)?;
    supervisor.spawn("conntrack-close", move || closer.run())?;
    supervisor.spawn("conntrack-sweep", move || sweep.run(&wakes))
}
