//! Removes the flows whose first packet the node's firewall has dropped, and notes them for `lbctl explain`.
//!
//! The datapath opens a flow before netfilter has had its say, and hears nothing of a drop. It only knows that the
//! packet has not left the node yet.

use std::collections::VecDeque;

use anyhow::{Context, Result};
use lb_common::{
    Counters, Event, Flow, FlowKey, Role, SECOND, Suspect,
    control::Target,
    eviction::{Cursor, NEWEST_LEN},
};

use crate::{
    agent::served::Shared,
    datapath::{self, Cell, Cursors, Map, Maps, unsent},
    host::conntrack::Conntrack,
};

/// A client repeats its SYN after a second, and that SYN must find the flow to be tried on another backend.
const LIFETIME: u64 = SECOND * 3 / 2;
/// While some client is noted as blocked, so many of the newest flows are looked at each time, to see it get through.
const SAMPLE: u64 = 64;

pub(super) struct BlockedFlows {
    shared: Shared,
    flows: Map<FlowKey, Flow>,
    newest: Map<u32, FlowKey>,
    cursors: Cursors,
    counters: Cell<Counters>,
    conntrack: Conntrack,
    notes: Map<Suspect, u64>,
    /// When the latest of those notes was made.
    noted_at: u64,
    /// How far `newest` has been read.
    position: u64,
    /// How many flows had been opened and not forwarded, as far as that has been looked into.
    known_unsent: Option<u64>,
    /// Flows that had not left the node when they were found, each with the time at which it opened.
    suspects: VecDeque<(u64, Target)>,
    /// The same, for those that have turned out to be blocked and are yet to be removed.
    condemned: VecDeque<(u64, Target)>,
}

impl BlockedFlows {
    pub fn new(maps: &Maps, shared: Shared) -> Result<Self> {
        let notes = maps.blocked.clone().context("the BPF map `blocked` is missing")?;
        let mut noted_at = 0;
        notes.scan(|_, &time| noted_at = noted_at.max(time))?;
        Ok(Self {
            notes,
            noted_at,
            condemned: VecDeque::new(),
            shared,
            flows: maps.flows.clone(),
            newest: maps.newest.clone().context("the BPF map `newest` is missing")?,
            cursors: Cursors::of(maps)?,
            counters: maps.counters.clone(),
            conntrack: Conntrack::connect()?,
            position: 0,
            known_unsent: None,
            suspects: VecDeque::new(),
        })
    }

    pub fn remove_due(&mut self) -> Result<()> {
        self.find_suspects()?;
        let (now, mut blocked) = (datapath::now(), Vec::new());
        // The note is made early, because a repeated SYN may replace the flow with one to another backend.
        while let Some((opened, target)) =
            self.suspects.pop_front_if(|it| it.0 + unsent::CROSSING_TIME <= now)
        {
            if let Some(flow) = self.blocked_flow(&target)? {
                self.condemned.push_back((opened, target));
                self.notes.put(&unsent::ends(&target.key, &flow), &opened)?;
                self.noted_at = now;
            }
        }
        while let Some((_, target)) = self.condemned.pop_front_if(|it| it.0 + LIFETIME <= now) {
            blocked.extend(self.blocked_flow(&target)?.map(|_| target));
        }
        if !blocked.is_empty() {
            let control = self.shared.lock().control.clone();
            control.remove(&blocked)?;
        }
        Ok(())
    }

    /// Looks at the flows that have opened since the last call, unless the counters show that all have left.
    fn find_suspects(&mut self) -> Result<()> {
        let end = self.cursors.get(Cursor::Newest)?;
        let start = self.position.max(end.saturating_sub(NEWEST_LEN.into()));
        self.position = end;
        if start >= end {
            return Ok(());
        }
        self.withdraw_notes(start, end)?;
        let (mut opened, mut forwarded) = (0_u64, 0_u64);
        for counters in self.counters.each_cpu()? {
            opened += counters.events[Event::FlowOpened as usize];
            forwarded += counters.events[Event::FlowForwarded as usize];
        }
        let unsent = Some(opened.wrapping_sub(forwarded));
        if unsent == self.known_unsent {
            return Ok(());
        }
        self.known_unsent = unsent;
        for position in start..end {
            if let Some((key, flow)) = self.flow_at(position)?.filter(|(_, flow)| unsent::is_unsent(flow)) {
                self.suspects.push_back((flow.opened, Target { key, cookie: flow.cookie.into() }));
            }
        }
        Ok(())
    }

    /// Removes the note of each client that has got through to its backend since, as far as a sample shows.
    fn withdraw_notes(&self, start: u64, end: u64) -> Result<()> {
        if self.noted_at == 0 || datapath::now() > self.noted_at + unsent::REMEMBERED_FOR {
            return Ok(());
        }
        for position in start.max(end.saturating_sub(SAMPLE))..end {
            if let Some((key, flow)) = self.flow_at(position)?.filter(|(_, flow)| !unsent::is_unsent(flow)) {
                self.notes.delete(&unsent::ends(&key, &flow))?;
            }
        }
        Ok(())
    }

    /// The flow at a position of `newest`, unless it has gone.
    fn flow_at(&self, position: u64) -> Result<Option<(FlowKey, Flow)>> {
        let key = self.newest.get(&((position % u64::from(NEWEST_LEN)) as u32))?.unwrap_or_default();
        Ok(self.flows.get(&key)?.filter(|flow| flow.role() == Role::Front).map(|flow| (key, flow)))
    }

    fn blocked_flow(&mut self, target: &Target) -> Result<Option<Flow>> {
        let is_it = |flow: &Flow| unsent::is_unsent(flow) && u64::from(flow.cookie) == target.cookie;
        let Some(flow) = self.flows.get(&target.key)?.filter(is_it) else { return Ok(None) };
        Ok(unsent::was_dropped(&mut self.conntrack, &target.key, &flow)?.then_some(flow))
    }
}
