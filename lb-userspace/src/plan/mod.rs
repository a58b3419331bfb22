//! Turns Services into writes to the maps. Nothing here reads a clock or touches the kernel.
//!
//! A change costs as much as the Services in it, however many others there are. The plan takes its own
//! writes for done, so the caller repeats a failed batch before it asks for the next.

mod claims;
mod desired;
mod limits;
mod pool;
mod tables;
#[cfg(test)]
mod tests;
mod writes;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    mem,
    net::IpAddr,
    rc::Rc,
};

use lb_common::{
    Addr, AddressFlags, ChunkKey, Forwarding, Frontend, FrontendKind, Names, RangeKey, Scheduler, ServiceId,
    Set,
};

pub(crate) use self::desired::{service_hash, service_id};
use self::{
    claims::{Admitted, Claims},
    desired::{DesiredState, Options},
    pool::{Chunks, Pool},
};
pub use self::{
    limits::Cost,
    writes::{Entries, Serving, Store, Table, Writes},
};
use crate::model::{Problem, Resolved, ServiceName, Unresolved, Update};

/// What the maps hold when the agent starts.
#[derive(Clone, Debug, Default)]
#[expect(missing_docs, reason = "each field is the map of that name")]
pub struct Found {
    pub frontends: Vec<Frontend>,
    pub backends: Vec<ChunkKey>,
    pub tables: Vec<ChunkKey>,
    pub ranges: Vec<RangeKey>,
    pub names: HashMap<ServiceId, Names>,
    pub addresses: HashMap<Addr, AddressFlags>,
}

/// A change to a Service for which there is no room.
enum Waiting {
    /// It fits once other Services leave room for this cost.
    Resolved(Resolved, Cost),
    /// The same, for a large Service.
    Unresolved(Unresolved, Cost),
    /// It has too many endpoints and source ranges, whatever other Services do.
    TooLarge,
}

/// What the maps of Services hold, and what waits for room in them.
pub struct Plan {
    scheduler: Scheduler,
    /// The Services that ask for `edge` or `dsr`.
    forwardings: HashMap<ServiceName, Forwarding>,
    with_slow_start: HashSet<ServiceName>,
    limits: Cost,
    used: Cost,
    services: HashMap<ServiceName, Rc<Admitted>>,
    /// Changes that a limit holds back. Meanwhile the Service stays as it was.
    waiting: BTreeMap<ServiceName, Waiting>,
    claims: Claims,
    sets: Pool<u64, Chunks>,
    ranges: Pool<u64, Vec<RangeKey>>,
    names: Pool<ServiceId, bool>,
    /// Whether the first update has come. Until then nothing is known to be unwanted.
    complete: bool,
    /// Whether some cost has fallen since the waiting changes were last tried.
    room_was_freed: bool,
    writes: Writes,
    problems: Vec<Problem>,
}

impl Plan {
    /// Takes over `found`. Its Services count as admitted, so that newcomers cannot crowd them out.
    pub fn new(scheduler: Scheduler, limits: Cost, mut found: Found) -> Self {
        for frontend in &mut found.frontends {
            (frontend.cluster.cursor, frontend.local.cursor) = (0, 0);
        }
        let mut plan = Self {
            scheduler,
            forwardings: HashMap::new(),
            with_slow_start: HashSet::new(),
            limits,
            used: Cost::default(),
            services: HashMap::new(),
            waiting: BTreeMap::new(),
            claims: Claims::new(&found.frontends, found.addresses),
            sets: Pool::of_sets(&found.backends, &found.tables),
            ranges: Pool::of_ranges(found.ranges),
            names: found.names.keys().map(|&id| (id, true)).collect(),
            complete: false,
            room_was_freed: false,
            writes: Writes::default(),
            problems: Vec::new(),
        };
        let mut services = HashMap::<_, Vec<_>>::new();
        for frontend in found.frontends {
            if let Some([namespace, name, _]) = found.names.get(&frontend.service).map(Names::parts) {
                let name = ServiceName { namespace: namespace.into(), name: name.into() };
                services.entry(name).or_default().push(frontend);
            }
        }
        for (name, frontends) in services {
            plan.set_frontends(&name, frontends);
        }
        plan
    }

    /// Takes the external IPs from the Services that were found in the maps.
    ///
    /// Otherwise one that a limit holds back would keep them, although they have been switched off.
    pub(crate) fn remove_external_ips(&mut self) {
        let is_external = |frontend: &Frontend| frontend.kind() == FrontendKind::ExternalIp;
        let affected = self.services.values().filter(|service| service.frontends.iter().any(is_external));
        for service in affected.cloned().collect::<Vec<_>>() {
            let others = service.frontends.iter().copied().filter(|frontend| !is_external(frontend));
            self.set_frontends(&service.name, others.collect());
        }
    }

    /// Says how the Service is forwarded from its next change on.
    pub(crate) fn set_forwarding(&mut self, name: &ServiceName, forwarding: Forwarding) {
        match forwarding {
            Forwarding::Stack => self.forwardings.remove(name),
            _ => self.forwardings.insert(name.clone(), forwarding),
        };
    }

    /// Says whether the Service has a slow start from its next change on.
    pub(crate) fn set_slow_start(&mut self, name: &ServiceName, has_slow_start: bool) {
        if has_slow_start {
            self.with_slow_start.insert(name.clone());
        } else {
            self.with_slow_start.remove(name);
        }
    }

    /// Has a ClusterIP served even while the node holds it, as a box does that is the master for a VIP.
    pub(crate) fn serve_held_cluster_ips(&mut self) {
        self.claims.serves_held_cluster_ips = true;
    }

    /// Takes in changed Services. The first call must hold every Service.
    pub fn update(&mut self, services: &[(ServiceName, Resolved)]) {
        self.apply_changes(services, Vec::new());
    }

    /// Like [`update`](Self::update), but also takes the unresolved Services out of `update`.
    ///
    /// Each is resolved only once it fits, which may be in a later call, and then joins `update.services`.
    pub fn admit(&mut self, update: &mut Update) {
        let admitted = self.apply_changes(&update.services, mem::take(&mut update.unresolved));
        update.services.extend(admitted);
    }

    /// Takes in the node's own addresses.
    pub fn set_node_addresses(&mut self, addresses: HashMap<Addr, AddressFlags>) {
        self.claims.set_node_addresses(addresses);
    }

    /// Plans to delete what has had no user since before the previous call. A packet may still be reading
    /// a set just after its frontend was switched, so leave time between calls.
    pub fn collect_garbage(&mut self) {
        if !self.complete {
            return;
        }
        for (set, chunks) in self.sets.collect() {
            // Backwards, so that what an interruption leaves is what an interrupted write would.
            let keys = |count: u32| (0..count.into()).rev().map(move |index| ChunkKey { set, index });
            self.writes.backends.delete.extend(keys(chunks.backends));
            self.writes.tables.delete.extend(keys(chunks.table));
        }
        self.writes.ranges.delete.extend(self.ranges.collect().into_iter().flat_map(|(_, keys)| keys));
        self.writes.names.delete.extend(self.names.collect().into_iter().map(|(id, _)| id));
    }

    /// What to write for all that has been taken in. Before the first update, that is only what follows
    /// from the node's addresses.
    pub fn take_writes(&mut self) -> Writes {
        let mut writes = Writes::default();
        if self.complete {
            writes = mem::take(&mut self.writes);
            self.claims.reconcile(&mut writes, &mut self.problems);
        } else {
            self.claims.reconcile_node_addresses(&mut writes);
        }
        let [frontends, addresses] = self.claims.entries();
        let [backends, tables] = self.sets.entries();
        let [names, _] = self.names.entries();
        let [ranges, _] = self.ranges.entries();
        writes.set_peak([frontends, addresses, names, backends, tables, ranges]);
        writes
    }

    /// What Services' owners should know, since the last call.
    pub fn take_problems(&mut self) -> Vec<Problem> {
        mem::take(&mut self.problems)
    }

    /// Whether a problem has ended that a change to another Service can end.
    pub(crate) fn has_solved(&self, problem: &Problem) -> bool {
        match problem.reason {
            "AddressInUse" => {
                !self.services.get(&problem.service).is_some_and(|it| self.claims.loses_any(it))
            }
            "LimitReached" => !self.waiting.contains_key(&problem.service),
            _ => false,
        }
    }

    /// Whether the first update has come.
    pub fn is_complete(&self) -> bool {
        self.complete
    }

    /// How many Services are served.
    pub fn services(&self) -> usize {
        self.services.len()
    }

    /// How many have a change that a limit holds back.
    pub fn refused(&self) -> usize {
        self.waiting.len()
    }

    /// What counts towards the limits.
    pub fn used(&self) -> Cost {
        self.used
    }

    /// The ClusterIPs.
    pub fn cluster_ips(&self) -> &BTreeSet<IpAddr> {
        self.claims.cluster_ips()
    }

    /// The address, protocol and port of each frontend at an external or load-balancer IP.
    pub fn external_ports(&self) -> &BTreeSet<(IpAddr, u8, u16)> {
        self.claims.external_ports()
    }

    /// Whether some Service is reached at `address`, other than by a NodePort.
    pub fn is_service_address(&self, address: IpAddr) -> bool {
        self.claims.is_claimed(&address.into())
    }

    /// Returns the large Services that it has admitted and resolved.
    fn apply_changes(
        &mut self,
        services: &[(ServiceName, Resolved)],
        unresolved: Vec<(ServiceName, Unresolved)>,
    ) -> Vec<(ServiceName, Resolved)> {
        let large_names: Vec<_> = unresolved.iter().map(|(name, _)| name.clone()).collect();
        let changed = services.iter().map(|(name, _)| name).chain(&large_names);
        if !self.complete {
            self.complete = true;
            self.remove_all_except(&changed.clone().collect());
        }

        for (name, resolved) in services {
            self.waiting.remove(name);
            let cost = desired::cost(resolved.ports.iter(), self.options(name), self.ceiling(name));
            if self.refusal(name, cost).is_none() {
                self.install(name, resolved);
            } else {
                self.waiting.insert(name.clone(), Waiting::Resolved(resolved.clone(), cost));
            }
        }
        for (name, large) in unresolved {
            let waiting = self.measure(&name, large);
            self.waiting.insert(name, waiting);
        }

        let mut admitted = Vec::new();
        let mut some_may_fit = mem::take(&mut self.room_was_freed) || !large_names.is_empty();
        while some_may_fit {
            admitted.append(&mut self.admit_waiting());
            some_may_fit = mem::take(&mut self.room_was_freed);
        }
        for name in changed {
            self.report_if_waiting(name);
        }
        admitted
    }

    fn remove_all_except(&mut self, listed: &HashSet<&ServiceName>) {
        let gone: Vec<_> = self.services.keys().filter(|name| !listed.contains(name)).cloned().collect();
        for name in gone {
            self.set_frontends(&name, Vec::new());
        }
    }

    /// Works out what a large Service would cost, without resolving it as a whole.
    fn measure(&self, name: &ServiceName, large: Unresolved) -> Waiting {
        if large.endpoints_and_ranges() > self.limits.endpoints_and_ranges_limit() {
            return Waiting::TooLarge;
        }
        let cost = desired::cost(large.ports(), self.options(name), self.ceiling(name));
        Waiting::Unresolved(large, cost)
    }

    /// Installs each waiting change that fits. Returns the large Services among them.
    fn admit_waiting(&mut self) -> Vec<(ServiceName, Resolved)> {
        let mut admitted = Vec::new();
        for (name, waiting) in mem::take(&mut self.waiting) {
            match waiting {
                Waiting::Resolved(resolved, cost) if self.refusal(&name, cost).is_none() => {
                    self.install(&name, &resolved);
                }
                Waiting::Unresolved(large, cost) if self.refusal(&name, cost).is_none() => {
                    let resolved = large.resolve();
                    self.install(&name, &resolved);
                    admitted.push((name, resolved));
                }
                _ => {
                    self.waiting.insert(name, waiting);
                }
            }
        }
        admitted
    }

    fn report_if_waiting(&mut self, name: &ServiceName) {
        let refusal = match self.waiting.get(name) {
            None => None,
            Some(Waiting::Resolved(_, cost) | Waiting::Unresolved(_, cost)) => self.refusal(name, *cost),
            Some(Waiting::TooLarge) => Some(format!(
                "its ports have more than {} endpoints and source ranges in total, so the \
                 change to the Service is not applied on this node: split the Service, or \
                 raise --max-backends above that number",
                self.limits.endpoints_and_ranges_limit()
            )),
        };
        if let Some(message) = refusal {
            self.problems.push(Problem { service: name.clone(), reason: "LimitReached", message });
        }
    }

    fn options(&self, name: &ServiceName) -> Options {
        let forwarding = self.forwardings.get(name).copied().unwrap_or(Forwarding::Stack);
        Options {
            default_scheduler: self.scheduler,
            forwarding,
            has_slow_start: self.with_slow_start.contains(name),
        }
    }

    fn present_cost(&self, name: &ServiceName) -> Cost {
        self.services.get(name).map(|service| service.cost).unwrap_or_default()
    }

    /// Above this cost the Service is refused even on an empty node. After a restart with lower limits,
    /// it may keep what it has.
    fn ceiling(&self, name: &ServiceName) -> Cost {
        self.limits.max(self.present_cost(name))
    }

    /// Why there is no room for the Service to have this cost.
    fn refusal(&self, name: &ServiceName, cost: Cost) -> Option<String> {
        self.limits.refusal(self.used, self.present_cost(name), cost)
    }

    /// Plans the writes for a Service that fits.
    fn install(&mut self, name: &ServiceName, resolved: &Resolved) {
        self.problems.extend(desired::too_many_endpoints(name, resolved));
        let desired = DesiredState::new(name, resolved, self.options(name));
        for (id, backends) in desired.sets {
            if self.sets.store(id, Chunks::of(&backends.set)) {
                backends.write(&mut self.writes);
            }
        }
        for (id, keys) in desired.ranges {
            if self.ranges.store(id, keys.clone()) {
                self.writes.ranges.put.extend(keys.into_iter().map(|key| (key, 1)));
            }
        }
        // This marks every old port as gone, so it must come before the ports that stay are marked.
        self.set_frontends(name, desired.frontends);
        for port in desired.ports {
            if self.names.store(port.id, true) {
                self.writes.names.put.push((port.id, Names::new([&name.namespace, &name.name, &port.name])));
            }
            self.writes.serving.insert(port.id, Some(port.serving));
        }
    }

    /// Replaces the frontends of a Service. With none, the Service is removed.
    fn set_frontends(&mut self, name: &ServiceName, frontends: Vec<Frontend>) {
        let new = Rc::new(Admitted { name: name.clone(), cost: Cost::of(&frontends), frontends });
        self.count_uses(&new, 1);
        self.claims.add(&new);
        self.used = self.used + new.cost;
        let cost = new.cost;
        let old = if new.frontends.is_empty() {
            self.services.remove(name)
        } else {
            self.services.insert(name.clone(), new)
        };
        if let Some(old) = old {
            self.count_uses(&old, -1);
            self.claims.remove(&old);
            self.used = self.used - old.cost;
            self.room_was_freed |= cost.is_anywhere_below(old.cost);
            self.writes.serving.extend(old.frontends.iter().map(|frontend| (frontend.service, None)));
        }
    }

    fn count_uses(&mut self, service: &Admitted, change: i32) {
        for frontend in &service.frontends {
            self.names.count(frontend.service, change);
            for Set { id, .. } in [frontend.cluster, frontend.local].into_iter().filter(|set| set.id != 0) {
                self.sets.count(id, change);
            }
            if frontend.ranges != 0 {
                self.ranges.count(frontend.ranges, change);
            }
        }
    }
}
