//! Keeps the `statuses` map: why a backend gets no traffic, when its slow start began, and when its connections close.
//!
//! The map is also the agent's memory of those, so a restart begins no ramp and no wait again.

use std::{
    collections::{HashMap, HashSet},
    io, mem,
    net::SocketAddr,
    time::Duration,
};

use anyhow::{Context, Result};
use bytemuck::Zeroable;
use lb_common::{BackendState, BackendStatus, Endpoint, ServiceId, UsageKey};

use crate::{
    datapath::{Map, Maps},
    model::{Balancing, Member, Roster, ServiceName},
    plan::service_id,
};

/// The statuses of one Service port's backends.
type Port = HashMap<Endpoint, BackendStatus>;

pub(super) struct Statuses {
    map: Map<UsageKey, BackendStatus>,
    /// What the map is to hold. No port is empty.
    ports: HashMap<ServiceId, Port>,
    /// The ports of each Service that has any there.
    services: HashMap<ServiceName, HashSet<ServiceId>>,
    /// The ports that an earlier agent has left, until the first update.
    inherited: HashSet<ServiceId>,
    /// The ports that have just been given a time for closing connections, with that time.
    newly_closing: HashMap<ServiceId, u64>,
    /// The backends that still fail their check, and whose connections have been closed.
    closed: HashSet<UsageKey>,
    /// The backends that the map may have wrong.
    unwritten: HashSet<UsageKey>,
    /// Those for which it has no room.
    left_out: HashSet<UsageKey>,
}

impl Statuses {
    /// Takes over the map.
    pub fn new(maps: &Maps) -> Result<Self> {
        let map = maps.statuses.clone().context("the BPF map `statuses` is missing")?;
        let mut ports = HashMap::<_, Port>::new();
        map.scan(|key, &status| ports.entry(key.service).or_default().extend([(key.backend, status)]))?;
        let inherited = ports.keys().copied().collect();
        let (services, newly_closing, closed, unwritten, left_out) = Default::default();
        Ok(Self { map, ports, services, inherited, newly_closing, closed, unwritten, left_out })
    }

    /// The targets that were failing their health check under the last agent, and how.
    pub fn failures(&self, maps: &Maps) -> io::Result<Vec<(ServiceName, SocketAddr, String)>> {
        let mut failures = Vec::new();
        for (id, port) in &self.ports {
            let Some(names) = maps.names.get(id)? else { continue };
            let [namespace, name, _] = names.parts();
            let service = ServiceName { namespace: namespace.into(), name: name.into() };
            failures.extend(port.iter().filter_map(|(backend, status)| {
                let target = SocketAddr::new(backend.addr.into(), status.failing_port);
                Some((service.clone(), target, status.failure()?.into()))
            }));
        }
        Ok(failures)
    }

    /// Takes in the Services that have changed. The first call must hold every Service.
    pub fn update(&mut self, rosters: &[(ServiceName, Roster)], now: u64) {
        for (name, roster) in rosters {
            self.update_service(name, roster, now);
        }
        for id in mem::take(&mut self.inherited) {
            self.retire_port(id, None, now);
        }
    }

    fn update_service(&mut self, name: &ServiceName, roster: &Roster, now: u64) {
        let earlier = self.services.remove(name).unwrap_or_default();
        let mut listed = HashSet::new();
        for port in &roster.ports {
            let id = service_id(name, &port.name, port.protocol, port.family);
            let before = self.ports.get(&id);
            let close_after = close_after(&roster.balancing);
            let was_closing =
                before.is_some_and(|it| it.values().any(|it| it.close_after != BackendStatus::NEVER));
            if close_after != BackendStatus::NEVER && !was_closing {
                self.newly_closing.insert(id, close_after);
            }
            let after = next_statuses(before.unwrap_or(&Port::new()), &port.backends, &roster.balancing, now);
            self.replace_port(id, after);
            self.inherited.remove(&id);
            listed.insert(id);
        }
        for &id in earlier.difference(&listed) {
            // A port that was renamed, or left out of the roster for its size, still has its backends.
            let members = roster.ports.iter().flat_map(|port| &port.backends);
            let serving: HashSet<Endpoint> = members.map(|it| it.address.into()).collect();
            let backends = self.ports.get(&id).into_iter().flatten();
            let gone = backends.filter(|(backend, _)| !roster.is_cut_short && !serving.contains(backend));
            self.replace_port(id, gone.map(|(&backend, &status)| (backend, status)).collect());
            self.retire_port(id, roster.exists.then(|| close_after(&roster.balancing)), now);
        }
        listed.extend(earlier);
        listed.retain(|id| self.ports.contains_key(id) || self.newly_closing.contains_key(id));
        if !listed.is_empty() {
            self.services.insert(name.clone(), listed);
        }
    }

    /// Has every backend of a port removed. Without a `close_after`, each keeps the one that it has.
    fn retire_port(&mut self, id: ServiceId, close_after: Option<u64>, now: u64) {
        let backends = self.ports.get(&id).into_iter().flatten();
        let after = backends.filter_map(|(&backend, status)| {
            Some((backend, removed(Some(status), close_after.unwrap_or(status.close_after), now)?))
        });
        self.replace_port(id, after.collect());
    }

    fn replace_port(&mut self, service: ServiceId, after: Port) {
        let before = self.ports.remove(&service).unwrap_or_default();
        let changed = before.keys().chain(after.keys()).filter(|it| before.get(it) != after.get(it));
        self.unwritten.extend(changed.map(|&backend| UsageKey { service, backend }));
        if !after.is_empty() {
            self.ports.insert(service, after);
        }
    }

    /// Begins the wait for backends that had gone, with their connections open, before their port had such a time.
    pub fn add_earlier_backends(&mut self, maps: &Maps, now: u64) -> io::Result<()> {
        if self.newly_closing.is_empty() {
            return Ok(());
        }
        maps.usage.scan(|key, usage| {
            let close_after =
                self.newly_closing.get(&key.service).filter(|_| usage.active | usage.inactive != 0);
            if let Some(status) = close_after.and_then(|&close_after| removed(None, close_after, now)) {
                self.ports.entry(key.service).or_default().entry(key.backend).or_insert(status);
                self.unwritten.insert(*key);
            }
        })?;
        self.newly_closing.clear();
        Ok(())
    }

    /// The backends whose connections are to be closed now.
    pub fn take_due(&mut self, now: u64) -> Vec<UsageKey> {
        let mut due = HashSet::new();
        for (&service, port) in &mut self.ports {
            port.retain(|&backend, status| {
                let is_due = status.closes_at().is_some_and(|time| time <= now);
                let is_over = is_due && status.state() == BackendState::Removed;
                due.extend(is_due.then_some(UsageKey { service, backend }));
                self.unwritten.extend(is_over.then_some(UsageKey { service, backend }));
                !is_over
            });
        }
        if self.ports.extract_if(|_, port| port.is_empty()).count() > 0 {
            self.services.retain(|_, ids| ids.iter().any(|id| self.ports.contains_key(id)));
        }
        let earlier = mem::replace(&mut self.closed, due);
        self.closed.difference(&earlier).copied().collect()
    }

    /// Brings the map up to date. After an error, the next call goes on from there.
    pub fn write(&mut self) -> io::Result<()> {
        if self.unwritten.is_empty() {
            return Ok(());
        }
        self.unwritten.extend(self.left_out.drain());
        let wanted = |key: &UsageKey| self.ports.get(&key.service)?.get(&key.backend);
        let mut changes: Vec<_> = self.unwritten.iter().map(|key| (*key, wanted(key))).collect();
        // Deletions make room for the rest.
        changes.sort_unstable_by_key(|(_, status)| status.is_some());
        for (key, status) in changes {
            match status.map_or_else(|| self.map.delete(&key).map(drop), |status| self.map.put(&key, status))
            {
                Err(error) if error.raw_os_error() == Some(libc::E2BIG) => self.left_out.extend([key]),
                outcome => outcome?,
            }
            self.unwritten.remove(&key);
        }
        self.unwritten.shrink_to_fit();
        Ok(())
    }

    /// What to say while the map is too small.
    pub fn warning(&self) -> Option<String> {
        let capacity = self.map.capacity();
        (!self.left_out.is_empty()).then(|| {
            format!(
                "the BPF map `statuses` is full with {capacity} backends, so the \
                 remaining backends get no slow start"
            )
        })
    }
}

fn nanoseconds(duration: Duration) -> u64 {
    duration.as_nanos() as u64
}

fn close_after(balancing: &Balancing) -> u64 {
    balancing.close_removed_after.map_or(BackendStatus::NEVER, nanoseconds)
}

/// The statuses of a port that had those `before`, and now has these `members`.
fn next_statuses(before: &Port, members: &[Member], balancing: &Balancing, now: u64) -> Port {
    use BackendState::{Draining, Serving};
    let was = |member: &Member| before.get(&member.address.into());
    // A ramp needs another backend to take the rest.
    let some_stays =
        members.iter().any(|it| it.state == Serving && was(it).is_some_and(|it| it.state() == Serving));
    let status = |member: &Member| {
        let since = match (member.state, was(member)) {
            (Serving, Some(earlier)) if earlier.state() == Serving => earlier.since,
            (Serving, _) if some_stays && balancing.slow_start.is_some() => now,
            (state, earlier) if state.has_stopped() => stopped_since(earlier, now),
            _ => 0,
        };
        let mut status = BackendStatus {
            since,
            slow_start: balancing.slow_start.map_or(0, nanoseconds),
            close_after: close_after(balancing),
            state: member.state as u8,
            ..Zeroable::zeroed()
        };
        member.failure.iter().for_each(|(port, failure)| status.set_failure(*port, failure));
        (member.address.into(), status)
    };
    let is_special = |member: &&Member| member.state == Draining || *balancing != Balancing::default();
    let gone = before
        .iter()
        .filter_map(|(&it, status)| Some((it, removed(Some(status), close_after(balancing), now)?)));
    // A member replaces what is said of it as one that has gone.
    gone.chain(members.iter().filter(is_special).map(status)).collect()
}

fn stopped_since(earlier: Option<&BackendStatus>, now: u64) -> u64 {
    earlier.filter(|it| it.state().has_stopped()).map_or(now, |it| it.since)
}

/// The status of a backend that has gone, if its connections are to be closed.
fn removed(earlier: Option<&BackendStatus>, close_after: u64, now: u64) -> Option<BackendStatus> {
    (close_after != BackendStatus::NEVER).then(|| BackendStatus {
        since: stopped_since(earlier, now),
        close_after,
        state: BackendState::Removed as u8,
        ..Zeroable::zeroed()
    })
}

#[cfg(test)]
mod tests {
    use BackendState::{Draining, Removed, Serving, Unhealthy};

    use super::*;

    /// Gives a port each list of backends in turn, at the times 1, 2 and so on. Returns the last states and times.
    fn after(balancing: &Balancing, lists: &[&[(u16, BackendState)]]) -> Vec<(u16, BackendState, u64)> {
        let member = |&(port, state): &(u16, _)| Member {
            address: ([10, 0, 0, 1], port).into(),
            state,
            failure: None,
        };
        let port = lists.iter().zip(1..).fold(Port::new(), |before, (list, now)| {
            next_statuses(&before, &Vec::from_iter(list.iter().map(member)), balancing, now)
        });
        let mut all: Vec<_> =
            port.iter().map(|(backend, it)| (backend.port.number(), it.state(), it.since)).collect();
        all.sort_unstable();
        all
    }

    #[test]
    fn only_a_backend_that_joins_others_gets_a_ramp() {
        let slow = Balancing { slow_start: Some(Duration::from_secs(60)), ..Balancing::default() };
        let (one, both) = (&[(1, Serving)][..], &[(1, Serving), (2, Serving)][..]);
        assert_eq!(after(&slow, &[both]), [(1, Serving, 0), (2, Serving, 0)]);
        assert_eq!(after(&slow, &[one, both, both]), [(1, Serving, 0), (2, Serving, 2)]);
        assert_eq!(after(&slow, &[one, &[(2, Serving)]]), [(2, Serving, 0)]);
        for absence in [Draining, Unhealthy] {
            let returned = after(&slow, &[both, &[(1, Serving), (2, absence)], both]);
            assert_eq!(returned, [(1, Serving, 0), (2, Serving, 3)]);
        }
    }

    #[test]
    fn the_wait_for_closing_begins_when_a_backend_stops_serving() {
        let closing = Balancing { close_removed_after: Some(Duration::ZERO), ..Balancing::default() };
        assert_eq!(after(&closing, &[&[(1, Serving)], &[(1, Draining)], &[], &[]]), [(1, Removed, 3)]);
        assert_eq!(after(&closing, &[&[(1, Serving)], &[(1, Unhealthy)], &[]]), [(1, Removed, 2)]);
        assert_eq!(after(&closing, &[&[(1, Serving)], &[], &[(1, Serving)]]), [(1, Serving, 0)]);
    }

    #[test]
    fn an_ordinary_service_has_statuses_only_for_its_drained_backends() {
        let list = &[(1, Serving), (2, Draining)][..];
        assert_eq!(after(&Balancing::default(), &[list]), [(2, Draining, 0)]);
        assert_eq!(after(&Balancing::default(), &[list, &[(1, Serving), (2, Serving)]]), []);
    }
}
