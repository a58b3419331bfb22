//! Whole flows, put together from their entries.

use std::{
    collections::{HashMap, HashSet},
    io,
};

use lb_common::{
    Addr, Endpoint, Flow, FlowFlags, FlowKey, Hop, Role, State, Traffic, Tuple, Usage, UsageKey,
    control::Target, hash,
};

use super::Maps;

/// A flow with what its other entries know.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LiveFlow {
    /// The key of the front entry.
    pub key: FlowKey,
    /// The front entry: the state, the Service, and the client's traffic and way through the node.
    pub front: Flow,
    /// What the backend has sent.
    pub replies: Traffic,
    /// The replies' way through the node.
    pub reply_hop: Hop,
}

impl LiveFlow {
    /// What the client sends.
    pub fn dialled(&self) -> Tuple {
        self.key.tuple(self.front.flipped != 0)
    }

    /// Whom the backend sees. The port is zero while SNAT is pending.
    pub fn source(&self) -> Endpoint {
        if self.backend_node().is_some() { self.dialled().sender() } else { self.front.becomes.sender() }
    }

    /// For a DSR flow, the node to which its requests are handed.
    pub(crate) fn backend_node(&self) -> Option<Addr> {
        self.front.flags.has(FlowFlags::DSR).then_some(self.front.becomes.source)
    }

    /// The tuples of its middle and back entries, as far as it has them.
    fn reply_tuples(&self) -> impl Iterator<Item = Tuple> + use<> {
        let Flow { flags, becomes, middle_port, .. } = self.front;
        let mut before_snat = None;
        if flags.has(FlowFlags::SNAT)
            && !flags.has(FlowFlags::OUTBOUND | FlowFlags::NETFILTER | FlowFlags::EDGE)
        {
            let client = Endpoint::new(self.dialled().source, middle_port);
            before_snat = Some(Tuple::new(client, becomes.receiver(), becomes.protocol));
        }
        // SNAT may have changed nothing, and one entry must not be counted twice.
        let to_backend = Some(becomes).filter(|&tuple| Some(tuple) != before_snat);
        before_snat.into_iter().chain(to_backend)
    }

    fn add_traffic_to(&self, stats: &mut HashMap<UsageKey, Usage>) {
        if self.front.flags.has(FlowFlags::COUNTED) {
            let usage = stats.entry(self.front.usage_key()).or_default();
            usage.inbound += self.front.traffic;
            usage.outbound += self.replies;
        }
    }

    /// What to pass to [`Control::remove`](super::Control::remove).
    pub fn target(&self) -> Target {
        Target { key: self.key, cookie: self.front.cookie.into() }
    }
}

impl Maps {
    /// Visits every entry of the flow table. One that moves to the next table meanwhile is seen twice.
    pub fn scan_flows(&self, mut visit: impl FnMut(&FlowKey, &Flow)) -> io::Result<()> {
        [&self.flows].into_iter().chain(&self.next_flows).try_for_each(|table| table.scan(&mut visit))
    }

    /// Looks up one entry of the flow table.
    pub(crate) fn flow_entry(&self, key: &FlowKey) -> io::Result<Option<Flow>> {
        // Entries move only from the first table to the next, so in this order none is missed.
        for table in [&self.flows].into_iter().chain(&self.next_flows) {
            if let Some(entry) = table.get(key)? {
                return Ok(Some(entry));
            }
        }
        Ok(None)
    }

    /// Visits the front entry of each flow that is not being removed, but for transit flows. One may be seen twice.
    pub(crate) fn scan_front_entries(&self, mut visit: impl FnMut(&FlowKey, &Flow)) -> io::Result<()> {
        self.scan_flows(|key, entry| {
            if entry.role() == Role::Front
                && entry.state() != State::Dead
                && !entry.flags.has(FlowFlags::TRANSIT)
            {
                visit(key, entry);
            }
        })
    }

    /// Those of the flows that are not over which `is_wanted`.
    pub(crate) fn open_flows(&self, is_wanted: impl Fn(&Flow) -> bool) -> io::Result<Vec<Target>> {
        let mut open = Vec::new();
        self.scan_front_entries(|&key, flow| {
            if !flow.state().is_over() && is_wanted(flow) {
                open.push(Target { key, cookie: flow.cookie.into() });
            }
        })?;
        Ok(open)
    }

    /// Completes a front entry with what the flow's other entries know.
    pub(crate) fn live_flow(&self, key: FlowKey, front: Flow) -> io::Result<LiveFlow> {
        let mut flow = LiveFlow { key, front, replies: Traffic::default(), reply_hop: Hop::default() };
        for tuple in flow.reply_tuples() {
            let Some(entry) = self.flow_entry(&FlowKey::of(&tuple))? else { continue };
            if entry.cookie == front.cookie && matches!(entry.role(), Role::Middle | Role::Back) {
                flow.replies += entry.traffic;
                if entry.hop.until > flow.reply_hop.until {
                    flow.reply_hop = entry.hop;
                }
            }
        }
        Ok(flow)
    }

    /// Visits each flow once, keeping only a hash of its key.
    fn scan_live_flows(&self, mut visit: impl FnMut(LiveFlow)) -> io::Result<()> {
        let mut seen = HashSet::new();
        let mut outcome = Ok(());
        self.scan_front_entries(|&key, &front| {
            if outcome.is_ok() && seen.insert(hash::flow(&key)) {
                outcome = self.live_flow(key, front).map(&mut visit);
            }
        })?;
        outcome
    }

    /// The flows, in no order. Expired ones are included until they are removed, and so are shadow flows.
    ///
    /// It holds them all in memory, at some 300 bytes each.
    pub fn live_flows(&self) -> io::Result<Vec<LiveFlow>> {
        let mut flows = Vec::new();
        self.scan_live_flows(|flow| flows.push(flow))?;
        Ok(flows)
    }

    /// Like [`backend_stats`] for all live flows, without holding them in memory.
    pub(crate) fn current_usage(&self) -> io::Result<HashMap<UsageKey, Usage>> {
        let mut stats = HashMap::new();
        self.scan_live_flows(|flow| flow.add_traffic_to(&mut stats))?;
        // The records come last, so that a flow which ends meanwhile is counted twice rather than never.
        self.usage.scan(|&key, &record| {
            let sum = stats.entry(key).or_default();
            let (inbound, outbound) = (sum.inbound, sum.outbound);
            *sum = record;
            sum.inbound += inbound;
            sum.outbound += outbound;
        })?;
        Ok(stats)
    }
}

/// Each backend's [`Usage`], with the traffic of `flows` added to that of the flows that have gone.
pub fn backend_stats(maps: &Maps, flows: &[LiveFlow]) -> io::Result<HashMap<UsageKey, Usage>> {
    let mut stats = maps.usage.dump()?;
    for flow in flows {
        flow.add_traffic_to(&mut stats);
    }
    Ok(stats)
}
