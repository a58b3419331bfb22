//! Keeps room in the flow table, in kernel memory and under `--max-flows` alike.
//!
//! The datapath gets by without any of this. It then has only what is left of its reserve of memory, and evicts
//! among a sample of recent flows.

mod blocked;
mod reserve;
mod victims;

use std::{thread, time::Duration};

use anyhow::{Context, Result};

use self::{blocked::BlockedFlows, reserve::Reserve, victims::Victims};
use super::{faults::RepeatedError, served::Shared, supervisor::Supervisor};
use crate::datapath::Maps;

const TICK: Duration = Duration::from_millis(100);

/// Starts two threads, since finding victims in a large table takes long. The flow table must be the final one.
pub(super) fn start(maps: &Maps, shared: &Shared, supervisor: &Supervisor) -> Result<()> {
    let mut reserve = Reserve::new(maps)?;
    let mut blocked = BlockedFlows::new(maps, shared.clone())?;
    let mut victims = Victims::new(maps)?;
    let [mut reserve_error, mut blocked_error, mut victims_error]: [RepeatedError; 3] = Default::default();

    supervisor.spawn("flow-table", move || {
        loop {
            reserve_error.log(reserve.refill().context("cannot refill the flow table's memory reserve"));
            blocked_error
                .log(blocked.remove_due().context("cannot remove flows that the firewall has blocked"));
            thread::sleep(TICK);
        }
    })?;
    supervisor.spawn("flow-victims", move || {
        loop {
            victims_error.log(victims.refill().context("cannot choose the flows to evict"));
            thread::sleep(if victims.are_in_demand() { TICK / 10 } else { TICK });
        }
    })
}
