//! Finding the flows that must go. The datapath removes them, since only it can do so safely.

use std::{
    collections::{HashMap, HashSet},
    io, mem,
    net::SocketAddr,
    time::{Duration, Instant},
};

use lb_common::{FlowFlags, Role, State, UsageKey, control::Target};
use tracing::debug;

use super::{
    closing,
    stale::{StaleCheck, is_movable},
};
use crate::{
    agent::served::Shared,
    datapath::{self, Cell},
};

/// How long a new flow may await its first answers. A backend that has just left usually still gives them.
const GRACE: Duration = Duration::from_millis(400);

/// The most long-lived flows that are remembered between scans, for each backend and in all. Each takes 48 bytes.
const MOST_REMEMBERED_EACH: usize = 1024;
const MOST_REMEMBERED: usize = 65_536;
/// A DNS lookup sends two queries, so a flow with more requests than that is likely to go on.
const FEW_REQUESTS: u64 = 2;

/// The flows of one backend.
#[derive(Clone, Copy, Default)]
pub(super) struct BackendFlows {
    pub active: u32,
    pub inactive: u32,
    /// Whether one of them must go if the backend stops serving.
    pub has_movable: bool,
}

/// What a scan of the flow table has found.
#[derive(Default)]
pub(super) struct Scan {
    pub entries: u32,
    /// All the flows that were seen, including those that must go.
    pub backends: HashMap<UsageKey, BackendFlows>,
    /// Whether netfilter translates one of them.
    pub has_netfilter_flow: bool,
    expired: Vec<Target>,
    stale: Vec<Target>,
    /// Those whose client is to be told.
    to_close: Vec<Target>,
}

impl Scan {
    /// Removes what must go, and says how many flows that was.
    pub fn remove_flows(&self, shared: &Shared) -> io::Result<usize> {
        let control = shared.lock().control.clone();
        let closed = control.close(&shared.maps(), &self.to_close)?;
        Ok(closed + control.remove(&self.stale)? + control.expire(&self.expired)?)
    }
}

#[derive(Default)]
pub(super) struct FlowSweep {
    /// The cookies that the last sweep saw on no front entry. They take less memory to keep than keys.
    orphans: HashSet<u32>,
    long_lived: LongLived,
    /// Flows to look up again, and when. They were stale but in their [`GRACE`], or their backend has just left.
    to_recheck: Vec<Target>,
    recheck_at: Option<Instant>,
}

/// The flows whose clients would keep sending to a backend that has left, and so should not wait for a scan.
#[derive(Default)]
struct LongLived {
    by_backend: HashMap<UsageKey, Vec<Target>>,
    count: usize,
}

impl LongLived {
    fn add(&mut self, backend: UsageKey, flow: Target) {
        if self.count < MOST_REMEMBERED {
            let flows = self.by_backend.entry(backend).or_default();
            if flows.len() < MOST_REMEMBERED_EACH {
                flows.push(flow);
                self.count += 1;
            }
        }
    }
}

impl FlowSweep {
    /// Reads the whole table. `gone_pods` has the indexes of devices that have vanished.
    pub fn scan(&mut self, shared: &Shared, gone_pods: &HashSet<u32>) -> io::Result<Scan> {
        let maps = shared.maps();
        let mut scan = Scan::default();
        let transit_flows = maps.transit_census.as_ref().map_or(Ok(0), Cell::get)?;
        if maps.census.get()? == 0 && transit_flows == 0 && shared.lock().flow_entries == 0 {
            return Ok(scan);
        }
        let settings = maps.settings.get()?;
        let now = datapath::now();
        let mut check = StaleCheck::new(shared);
        let mut front_cookies = Vec::new();
        let mut other_cookies = Vec::new();
        let mut spared = Vec::new();
        let mut long_lived = LongLived::default();
        maps.scan_flows(|&key, entry| {
            scan.entries += 1;
            let target = Target { key, cookie: entry.cookie.into() };
            if entry.role() != Role::Front {
                other_cookies.push(entry.cookie);
                if entry.role() == Role::Signpost || self.orphans.contains(&entry.cookie) {
                    scan.expired.push(target);
                }
                return;
            }
            front_cookies.push(entry.cookie);
            scan.has_netfilter_flow |= entry.flags.has(FlowFlags::NETFILTER);
            if entry.flags.has(FlowFlags::COUNTED) && entry.state() != State::Dead {
                let flows = scan.backends.entry(entry.usage_key()).or_default();
                if entry.state().is_active() {
                    flows.active += 1;
                } else {
                    flows.inactive += 1;
                }
                flows.has_movable |= is_movable(&key, entry);
            }
            let is_young = now < entry.opened + GRACE.as_nanos() as u64;
            if settings.has_expired(entry, now) {
                scan.expired.push(target);
            } else if gone_pods.contains(&entry.backend_ifindex) && closing::is_wanted(&maps, entry) {
                scan.to_close.push(target);
            } else if gone_pods.contains(&entry.client_ifindex) || gone_pods.contains(&entry.backend_ifindex)
            {
                // Without its flow, the end that remains gets a reset at its next packet.
                scan.stale.push(target);
            } else if check.is_stale(&key, entry) {
                if is_young {
                    spared.push(target);
                } else {
                    scan.stale.push(target);
                }
            } else if !is_young && is_movable(&key, entry) && entry.traffic.packets > FEW_REQUESTS {
                long_lived.add(entry.usage_key(), target);
            }
        })?;
        self.long_lived = long_lived;
        self.orphans = difference(other_cookies, front_cookies);
        self.recheck_at = if spared.is_empty() { None } else { Some(Instant::now() + GRACE) };
        self.to_recheck = spared;
        Ok(scan)
    }

    /// Has the next recheck cover the long-lived flows that the last scan saw on `backend`.
    pub fn backend_has_left(&mut self, backend: &UsageKey) {
        if let Some(flows) = self.long_lived.by_backend.remove(backend) {
            debug!(
                "backend {} was removed and still has {} long-lived flows",
                SocketAddr::from(backend.backend),
                flows.len()
            );
            self.to_recheck.extend(flows);
            self.recheck_at.get_or_insert_with(Instant::now);
        }
    }

    /// When to call [`recheck`](Self::recheck), if any flow awaits that.
    pub fn recheck_at(&self) -> Option<Instant> {
        self.recheck_at
    }

    /// Looks those flows up, which needs no scan, and removes the ones that are stale.
    pub fn recheck(&mut self, shared: &Shared) -> io::Result<usize> {
        self.recheck_at = None;
        let maps = shared.maps();
        let mut check = StaleCheck::new(shared);
        let mut found = Scan::default();
        for target in mem::take(&mut self.to_recheck) {
            if maps.flow_entry(&target.key)?.is_some_and(|flow| check.is_stale(&target.key, &flow)) {
                found.stale.push(target);
            }
        }
        found.remove_flows(shared)
    }
}

/// The numbers that are in `all` and not in `excluded`.
fn difference(mut all: Vec<u32>, mut excluded: Vec<u32>) -> HashSet<u32> {
    all.sort_unstable();
    excluded.sort_unstable();
    let mut excluded = excluded.into_iter().peekable();
    all.retain(|number| {
        while excluded.next_if(|next| next < number).is_some() {}
        excluded.peek() != Some(number)
    });
    all.into_iter().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cookie_is_an_orphan_only_if_no_front_entry_has_it() {
        assert_eq!(difference(vec![9, 3, 5, 3, 1, 5, 12], vec![4, 9, 3, 2]), HashSet::from([1, 5, 12]));
    }
}
