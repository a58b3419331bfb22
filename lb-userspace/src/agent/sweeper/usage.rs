//! Keeping the `usage` map small and right.

use std::{collections::HashMap, io, sync::Arc};

use lb_common::{Endpoint, Traffic, Usage, UsageKey};
use tracing::debug;

use super::flows::BackendFlows;
use crate::{
    agent::served::{Shared, Totals},
    datapath::{self, Maps},
};

/// A backend's record, and the flows that it really had.
type Mismatch = (Usage, [u32; 2]);

#[derive(Default)]
pub(super) struct UsageSweep {
    /// Counts that the last sweep found wrong, perhaps only because flows came and went as it looked.
    mismatches: HashMap<UsageKey, Mismatch>,
}

impl UsageSweep {
    /// `seen` has the flows that a scan has just found.
    pub fn run(&mut self, shared: &Shared, seen: &HashMap<UsageKey, BackendFlows>) -> io::Result<()> {
        let maps = shared.maps();
        let records: Vec<(UsageKey, Usage)> = maps.usage.dump()?;
        let crowded = records.len() > maps.usage.capacity() as usize / 8 * 7;
        let now = datapath::now();
        let mut counts: HashMap<_, _> =
            seen.iter().map(|(&key, flows)| (key, [flows.active, flows.inactive])).collect();
        let mut mismatches = HashMap::new();
        for (key, usage) in records {
            let count = counts.remove(&key).unwrap_or_default();
            if count != [usage.active, usage.inactive] {
                mismatches.insert(key, (usage, count));
            } else if count == [0, 0] {
                let spare = crowded && usage.passed_over_until.max(usage.suspected_until) < now;
                retire(shared, &maps, &key, spare)?;
            }
        }
        // These backends have flows and no record.
        for (key, count) in counts {
            mismatches.insert(key, (Usage::default(), count));
        }
        for (key, mismatch) in &mismatches {
            if self.mismatches.get(key) == Some(mismatch) {
                correct(&maps, key, mismatch)?;
            }
        }
        self.mismatches = mismatches;
        Ok(())
    }
}

/// Removes the record of an idle backend that has left or can be `spared`, and keeps its totals.
fn retire(shared: &Shared, maps: &Maps, key: &UsageKey, spared: bool) -> io::Result<()> {
    let (gone, left) = {
        let served = shared.lock();
        (served.has_gone(key.service)?, served.has_left(key))
    };
    let rest = UsageKey { service: key.service, backend: Endpoint::default() };
    if !(gone || (*key != rest && (left || spared))) {
        return Ok(());
    }
    let Some(usage) = maps.usage.get(key)?.filter(|it| it.active | it.inactive == 0) else { return Ok(()) };
    maps.usage.delete(key)?;
    if !gone {
        let mut sum = maps.usage.get(&rest)?.unwrap_or_default();
        sum.connections += usage.connections;
        sum.failures += usage.failures;
        sum.inbound += usage.inbound;
        sum.outbound += usage.outbound;
        put_if_room(maps, &rest, &sum)?;
    }
    Ok(())
}

/// A record that has not changed since before the flows were counted should agree with them.
fn correct(maps: &Maps, key: &UsageKey, &(usage, [active, inactive]): &Mismatch) -> io::Result<()> {
    if maps.usage.get(key)?.unwrap_or_default() == usage {
        debug!(
            "correcting the flow counts of {key:?} from {usage:?} to {active} active and {inactive} inactive"
        );
        put_if_room(maps, key, &Usage { active, inactive, ..usage })?;
    }
    Ok(())
}

fn put_if_room(maps: &Maps, key: &UsageKey, usage: &Usage) -> io::Result<()> {
    maps.usage.put(key, usage).or_else(|error| match error.raw_os_error() {
        Some(libc::E2BIG) => Ok(()),
        _ => Err(error),
    })
}

/// Adds up what each Service has carried, for the metrics.
pub(super) fn publish_totals(shared: &Shared) -> io::Result<()> {
    let maps = shared.maps();
    let names: HashMap<_, _> = maps.names.dump()?;
    let service = |names: &lb_common::Names| [0, 1].map(|part| names.parts()[part].to_owned());
    let mut totals: HashMap<_, _> = names.values().map(|it| (service(it), Totals::default())).collect();
    for (key, usage) in maps.current_usage()? {
        let Some(names) = names.get(&key.service) else { continue };
        let sum = totals.entry(service(names)).or_default();
        sum.connections += usage.connections;
        sum.active += u64::from(usage.active);
        sum.inactive += u64::from(usage.inactive);
        sum.inbound += usage.inbound;
        sum.outbound += usage.outbound;
    }
    // A flow that ends while the maps are read counts twice for once, and a counter that fell would seem reset.
    let last = shared.lock().totals.clone();
    let most =
        |a: Traffic, b: Traffic| Traffic { packets: a.packets.max(b.packets), bytes: a.bytes.max(b.bytes) };
    for (service, sum) in &mut totals {
        if let Some(last) = last.get(service).filter(|last| last.connections <= sum.connections) {
            (sum.inbound, sum.outbound) =
                (most(sum.inbound, last.inbound), most(sum.outbound, last.outbound));
        }
    }
    shared.lock().totals = Arc::new(totals);
    Ok(())
}
