//! The UDP flows that netfilter translates, for the agent's tables or for the rules that kube-proxy has left.
//!
//! Conntrack keeps sending such a flow to its backend for as long as it is in use, even once the rules have gone. The
//! datapath never sees the node's own, so here they are made to leave a backend that has stopped serving. As in
//! kube-proxy, any flow that goes from a frontend to something else counts as one.

use std::{
    collections::{HashMap, HashSet},
    io, mem,
    net::SocketAddr,
    time::{Duration, Instant},
};

use anyhow::Result;
use lb_common::{
    AddressFlags, Endpoint, FlowFlags, FlowKey, FrontendKey, Protocol, Role, ServiceId, UsageKey,
};

use crate::{
    agent::served::Shared,
    datapath::Maps,
    host::conntrack::{Conntrack, Entry, Status},
};

/// How often to look while there are none. kube-proxy's rules make more until they are removed.
const PERIOD: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct TranslatedSweep {
    /// The Service addresses that had such flows in the last sweep.
    dialled: HashMap<SocketAddr, ServiceId>,
    last: Option<Instant>,
    /// Whether the flow table has one for netfilter. It may outlive conntrack's entry, and then needs the tables again.
    pub has_netfilter_flow: bool,
    /// Once the agent's tables have changed, the frontends that they have lost since the last sweep.
    removed: Option<HashSet<FrontendKey>>,
}

impl TranslatedSweep {
    /// Whether a Service had any in the last sweep.
    pub fn remain_for(&self, service: ServiceId) -> bool {
        self.dialled.values().any(|&it| it == service)
    }

    /// Has the next sweep also look for flows that began before their frontend, and so are not translated at all.
    pub fn tables_have_changed(&mut self, removed: Vec<FrontendKey>) {
        self.removed.get_or_insert_default().extend(removed);
    }

    pub fn run(&mut self, shared: &Shared) -> Result<()> {
        let is_due = !self.dialled.is_empty() || self.last.is_none_or(|last| last.elapsed() >= PERIOD);
        // Until the agent knows its Services, it cannot tell which flows are theirs.
        let knows_services = shared.lock().knows_a_service();
        if !is_due && self.removed.is_none() {
            return Ok(());
        }
        let (maps, start) = (shared.maps(), Instant::now());
        let status = if self.removed.is_some() { Status::empty() } else { Status::DNAT };
        let mut scan = Scan {
            shared,
            maps: &maps,
            before: mem::take(&mut self.dialled),
            removed: self.removed.take().unwrap_or_default(),
            dialled: &mut self.dialled,
            is_netfilter_used: self.has_netfilter_flow,
        };
        let (mut conntrack, mut stale) = (Conntrack::connect()?, Vec::new());
        conntrack.scan(status, |entry| {
            // When in doubt, an entry is left alone.
            if scan.is_stale(&entry).unwrap_or(false) {
                stale.push(entry);
            }
        })?;
        shared.lock().netfilter_unused_at = (!scan.is_netfilter_used).then_some(start);
        self.last = knows_services.then_some(start);
        stale.iter().try_for_each(|entry| conntrack.delete(&entry.key, Some(entry.id)))
    }
}

/// One pass over conntrack's table.
struct Scan<'a> {
    shared: &'a Shared,
    maps: &'a Maps,
    /// What `dialled` was after the last pass.
    before: HashMap<SocketAddr, ServiceId>,
    removed: HashSet<FrontendKey>,
    dialled: &'a mut HashMap<SocketAddr, ServiceId>,
    /// Whether a connection of any protocol is translated from a frontend.
    is_netfilter_used: bool,
}

impl Scan<'_> {
    fn is_stale(&mut self, entry: &Entry) -> io::Result<bool> {
        let (tuple, is_translated) = (entry.key.tuple, entry.status.contains(Status::DNAT));
        let is_udp = tuple.protocol == Protocol::Udp as u8;
        if !is_udp && (self.is_netfilter_used || !is_translated) {
            return Ok(false);
        }
        let Some(frontend) = self.maps.frontend_at(tuple.receiver(), tuple.protocol)? else {
            return Ok(is_udp && is_translated && self.was_frontend(tuple.receiver())?);
        };
        self.is_netfilter_used |= is_translated;
        if !is_udp {
            return Ok(false);
        }
        if is_translated {
            self.dialled.insert(tuple.receiver().into(), frontend.service);
        }
        let backend = UsageKey { service: frontend.service, backend: entry.reply.sender() };
        let has_left = self.shared.lock().has_left(&backend);
        Ok(has_left && !self.is_a_flows(entry)?)
    }

    fn was_frontend(&self, dialled: Endpoint) -> io::Result<bool> {
        let was_removed =
            |addr| self.removed.contains(&FrontendKey::new(addr, dialled.port, Protocol::Udp as u8));
        if self.before.contains_key(&dialled.into()) || was_removed(dialled.addr) {
            return Ok(true);
        }
        Ok(was_removed(dialled.addr.wildcard())
            && self.maps.addresses.get(&dialled.addr)?.is_some_and(|it| it.has(AddressFlags::NODE_PORTS)))
    }

    /// Whether the entry agrees with a flow of the datapath's, and so goes when that flow does.
    fn is_a_flows(&self, entry: &Entry) -> io::Result<bool> {
        let flow =
            self.maps.flow_entry(&FlowKey::of(&entry.key.tuple))?.filter(|it| it.role() == Role::Front);
        Ok(flow.is_some_and(|flow| match flow.flags.has(FlowFlags::NETFILTER) {
            true => entry.reply.sender() == flow.backend(),
            false => !entry.status.contains(Status::DNAT),
        }))
    }
}
