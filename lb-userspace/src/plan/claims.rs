//! Who gets each frontend, and what each address means.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    mem,
    net::{IpAddr, SocketAddr},
    rc::Rc,
};

use lb_common::{Addr, AddressFlags, Endpoint, Frontend, FrontendFlags, FrontendKey, FrontendKind, Protocol};

use super::{limits::Cost, writes::Writes};
use crate::model::{Problem, ServiceName};

/// For one Service at a time. Two large Services can share tens of thousands of frontends.
const MAX_CONFLICTS_REPORTED: usize = 20;

/// What to tell each Service that has lost frontends to others.
type Conflicts = BTreeMap<ServiceName, Vec<Problem>>;

/// A Service that has room.
pub(super) struct Admitted {
    pub name: ServiceName,
    pub frontends: Vec<Frontend>,
    pub cost: Cost,
}

/// One of a Service's frontends.
struct Claim {
    service: Rc<Admitted>,
    index: usize,
}

impl Claim {
    fn frontend(&self) -> &Frontend {
        &self.service.frontends[self.index]
    }

    /// Anyone may list an external IP, so it yields to addresses that were allocated.
    fn precedence(&self) -> (u8, bool, &ServiceName, usize) {
        let frontend = self.frontend();
        (frontend.kind, !frontend.flags.has(FrontendFlags::HAS_BACKENDS), &self.service.name, self.index)
    }
}

/// How many claims there are on an address.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Uses {
    cluster_ip: u32,
    external: u32,
}

#[derive(Default)]
pub(super) struct Claims {
    /// In a cluster, a ClusterIP that the node holds is left to its holder, such as NodeLocal DNSCache.
    pub serves_held_cluster_ips: bool,
    claims: HashMap<FrontendKey, Vec<Claim>>,
    uses: HashMap<Addr, Uses>,
    cluster_ips: BTreeSet<IpAddr>,
    external_ports: BTreeSet<(IpAddr, u8, u16)>,
    node: HashMap<Addr, AddressFlags>,
    /// What the maps hold.
    frontends: HashMap<FrontendKey, Frontend>,
    addresses: HashMap<Addr, AddressFlags>,
    /// The entries that may have to change.
    dirty_frontends: HashSet<FrontendKey>,
    dirty_addresses: HashSet<Addr>,
}

impl Claims {
    pub fn new(frontends: &[Frontend], addresses: HashMap<Addr, AddressFlags>) -> Self {
        Self {
            dirty_frontends: frontends.iter().map(|frontend| frontend.key).collect(),
            dirty_addresses: addresses.keys().copied().collect(),
            frontends: frontends.iter().map(|&frontend| (frontend.key, frontend)).collect(),
            addresses,
            ..Self::default()
        }
    }

    pub fn add(&mut self, service: &Rc<Admitted>) {
        for (index, frontend) in service.frontends.iter().enumerate() {
            self.claims.entry(frontend.key).or_default().push(Claim { service: service.clone(), index });
            self.count(frontend, 1);
        }
    }

    pub fn remove(&mut self, service: &Rc<Admitted>) {
        for frontend in &service.frontends {
            let claims = self.claims.entry(frontend.key).or_default();
            claims.retain(|claim| !Rc::ptr_eq(&claim.service, service));
            if claims.is_empty() {
                self.claims.remove(&frontend.key);
            }
            self.count(frontend, -1);
        }
    }

    fn count(&mut self, frontend: &Frontend, change: i32) {
        self.dirty_frontends.insert(frontend.key);
        let (addr, kind) = (frontend.key.addr, frontend.kind());
        if kind == FrontendKind::NodePort {
            return;
        }
        self.dirty_addresses.insert(addr);
        let uses = self.uses.entry(addr).or_default();
        let count = if kind == FrontendKind::ClusterIp { &mut uses.cluster_ip } else { &mut uses.external };
        *count = count.strict_add_signed(change);
        if uses.cluster_ip > 0 {
            self.cluster_ips.insert(addr.into());
        } else {
            self.cluster_ips.remove(&addr.into());
        }
        if *uses == Uses::default() {
            self.uses.remove(&addr);
        }
    }

    pub fn set_node_addresses(&mut self, node: HashMap<Addr, AddressFlags>) {
        let old = mem::replace(&mut self.node, node);
        let changed = old.keys().chain(self.node.keys()).filter(|addr| old.get(addr) != self.node.get(addr));
        let changed: HashSet<Addr> = changed.copied().collect();
        if changed.iter().any(|&addr| self.cluster_ips.contains(&addr.into())) {
            self.dirty_frontends.extend(self.claims.keys().filter(|key| changed.contains(&key.addr)));
        }
        self.dirty_addresses.extend(changed);
    }

    /// Plans the writes that bring every dirty entry up to date.
    pub fn reconcile(&mut self, writes: &mut Writes, problems: &mut Vec<Problem>) {
        let mut conflicts = Conflicts::new();
        for key in mem::take(&mut self.dirty_frontends) {
            self.reconcile_frontend(key, writes, &mut conflicts);
        }
        problems.extend(conflicts.into_values().flatten());
        for addr in mem::take(&mut self.dirty_addresses) {
            self.reconcile_address(addr, writes);
        }
    }

    /// Plans the writes for addresses that the node has gained or lost, and leaves all else dirty.
    /// One that stays keeps its meaning, which may depend on a Node that has not been seen yet.
    pub fn reconcile_node_addresses(&mut self, writes: &mut Writes) {
        // Every node has a loopback address, so its addresses are not known yet.
        if self.node.is_empty() {
            return;
        }
        let was_held = |addr: &Addr| self.addresses.get(addr).is_some_and(|it| it.has(AddressFlags::LOCAL));
        let moved = self.dirty_addresses.iter().filter(|addr| was_held(addr) != self.node.contains_key(addr));
        for addr in moved.copied().collect::<Vec<_>>() {
            for key in self.claims.keys().filter(|key| key.addr == addr).copied().collect::<Vec<_>>() {
                self.reconcile_frontend(key, writes, &mut Conflicts::new());
            }
            self.reconcile_address(addr, writes);
        }
    }

    fn reconcile_frontend(&mut self, key: FrontendKey, writes: &mut Writes, conflicts: &mut Conflicts) {
        let wanted = self.winning_frontend(&key, conflicts);
        let old = match wanted {
            Some(frontend) => self.frontends.insert(key, frontend),
            None => self.frontends.remove(&key),
        };
        writes.strands_flows |= old.is_some_and(|old| wanted.is_none_or(|new| new.service != old.service));
        let port = (key.addr.into(), key.protocol, key.port.number());
        writes.changes_external_ports |= match wanted.map(|frontend| frontend.kind()) {
            Some(FrontendKind::LoadBalancer | FrontendKind::ExternalIp) => self.external_ports.insert(port),
            _ => self.external_ports.remove(&port),
        };
        match wanted {
            _ if wanted == old => {}
            Some(frontend) => writes.frontends.put.push((key, frontend)),
            None => writes.frontends.delete.push(key),
        }
    }

    fn reconcile_address(&mut self, addr: Addr, writes: &mut Writes) {
        let old = self.addresses.get(&addr).copied().unwrap_or_default();
        let flags = self.address_flags(&addr);
        writes.strands_flows |= old.has(AddressFlags::LOCAL) && !flags.has(AddressFlags::LOCAL);
        if flags == AddressFlags::NONE {
            if self.addresses.remove(&addr).is_some() {
                writes.addresses.delete.push(addr);
            }
        } else if self.addresses.insert(addr, flags) != Some(flags) {
            writes.addresses.put.push((addr, flags));
        }
    }

    /// The value that `key` should have.
    fn winning_frontend(&self, key: &FrontendKey, conflicts: &mut Conflicts) -> Option<Frontend> {
        let claims = self.claims.get(key)?;
        let winner = claims.iter().min_by_key(|claim| claim.precedence())?;
        for loser in claims.iter().filter(|claim| claim.service.name != winner.service.name) {
            let reported = conflicts.entry(loser.service.name.clone()).or_default();
            if reported.len() < MAX_CONFLICTS_REPORTED {
                reported.push(conflict(loser, winner));
            }
        }
        if winner.frontend().kind() != FrontendKind::ClusterIp {
            return Some(*winner.frontend());
        }
        if !self.serves_held_cluster_ips {
            return (!self.node.contains_key(&key.addr)).then(|| *winner.frontend());
        }
        // A Service that lists its VIP as an external address too wants the external traffic policy there.
        let mut own = claims.iter().filter(|claim| claim.service.name == winner.service.name);
        let external = own.find(|claim| claim.frontend().kind() != FrontendKind::ClusterIp);
        Some(*external.unwrap_or(winner).frontend())
    }

    /// Whether one of the Service's frontends goes to another Service.
    pub fn loses_any(&self, service: &Admitted) -> bool {
        let contests = service.frontends.iter().filter_map(|frontend| self.claims.get(&frontend.key));
        let mut winners = contests.filter_map(|claims| claims.iter().min_by_key(|claim| claim.precedence()));
        winners.any(|winner| winner.service.name != service.name)
    }

    fn address_flags(&self, addr: &Addr) -> AddressFlags {
        let (node, uses) = (self.node.get(addr), self.uses.get(addr).copied().unwrap_or_default());
        // The other ports of a ClusterIP that the node holds are the node's own.
        let is_held_and_served = uses.cluster_ip > 0 && node.is_some() && self.serves_held_cluster_ips;
        node.copied().unwrap_or_default()
            | AddressFlags::CLUSTER_IP.when(uses.cluster_ip > 0 && node.is_none())
            | AddressFlags::EXTERNAL.when(uses.external > 0 || is_held_and_served)
    }

    /// How many frontends and addresses the maps hold.
    pub fn entries(&self) -> [u32; 2] {
        [self.frontends.len() as u32, self.addresses.len() as u32]
    }

    pub fn cluster_ips(&self) -> &BTreeSet<IpAddr> {
        &self.cluster_ips
    }

    pub fn external_ports(&self) -> &BTreeSet<(IpAddr, u8, u16)> {
        &self.external_ports
    }

    pub fn is_claimed(&self, addr: &Addr) -> bool {
        self.uses.contains_key(addr)
    }
}

fn conflict(loser: &Claim, winner: &Claim) -> Problem {
    let (key, kind) = (loser.frontend().key, loser.frontend().kind());
    let place = match kind {
        FrontendKind::NodePort => key.port.number().to_string(),
        _ => SocketAddr::from(Endpoint::new(key.addr, key.port)).to_string(),
    };
    let protocol = Protocol::from_code(key.protocol).map_or("", Protocol::name);
    let message = format!(
        "its {kind} {place}/{protocol} goes to {}, which has it too: change one",
        winner.service.name
    );
    Problem { service: loser.service.name.clone(), reason: "AddressInUse", message }
}
