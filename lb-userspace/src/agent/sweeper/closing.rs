//! Closing the connections to backends that have been removed, where their Service asks for that.

use std::{collections::HashSet, io};

use lb_common::{BackendStatus, Flow, UsageKey};
use tracing::info;

use crate::{agent::served::Shared, datapath::Maps};

/// Resets both ends of each connection to these backends, and removes all their flows.
pub(super) fn close_connections(shared: &Shared, backends: Vec<UsageKey>) -> io::Result<()> {
    let maps = shared.maps();
    let mut in_use = HashSet::new();
    for backend in backends {
        if maps.usage.get(&backend)?.is_some_and(|usage| usage.active | usage.inactive != 0) {
            in_use.insert(backend);
        }
    }
    if in_use.is_empty() {
        return Ok(());
    }
    let targets = maps.open_flows(|flow| in_use.contains(&flow.usage_key()))?;
    let control = shared.lock().control.clone();
    let closed = control.close(&maps, &targets)?;
    if closed > 0 {
        info!("closed {closed} connections to backends that have been removed");
    }
    Ok(())
}

/// Whether the flow's Service asks for that.
pub(super) fn is_wanted(maps: &Maps, flow: &Flow) -> bool {
    matches!(maps.backend_status(&flow.usage_key()), Ok(Some(status)) if status.close_after != BackendStatus::NEVER)
}
