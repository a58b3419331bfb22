//! Tells the datapath which flows to evict from a full table: the least valuable, and of those the oldest.
//!
//! That takes a look at every flow, for which a packet has no time. The datapath judges each victim again before
//! it evicts it, so a list that has gone stale costs only a lookup.

use std::{
    collections::BinaryHeap,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use lb_common::{
    Flow, FlowFlags, FlowKey, Role, Settings,
    control::Target,
    eviction::{Cursor, Evict, VICTIMS_LEN},
};

use crate::{
    agent::timer::cpu_time,
    datapath::{self, Cell, Cursors, Map, Maps},
};

/// The most victims that one scan keeps, at 64 bytes each. That is enough for a flood until the next scan.
const MOST: usize = 4 * VICTIMS_LEN as usize;
/// Scans take one part in so many of a CPU: while the victims last, and once they have been used up. A flood that
/// has used up all that a scan could keep gets the next at once.
const REST: u32 = 50;
const SHORT_REST: u32 = 10;
/// The least time for which an unused list is kept.
const SHELF_LIFE: Duration = Duration::from_secs(1);

/// A flow that could be evicted. The lesser goes first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Victim {
    class: Evict,
    /// When it was last of use.
    time: u64,
    /// The words of its [`Target`], which has no order of its own.
    target: [u64; 6],
}

pub(super) struct Victims {
    flows: Map<FlowKey, Flow>,
    flow_count: Cell<u64>,
    settings: Cell<Settings>,
    published: Map<u32, Target>,
    cursors: Cursors,
    /// The victims that have yet to be published, with the first to go at the end.
    waiting: Vec<Victim>,
    /// How many were published last.
    published_len: u64,
    /// Whether the last scan found more than it could keep.
    has_more: bool,
    /// When the last scan ended, and the CPU time that it took.
    last_scan: Option<(Instant, Duration)>,
    in_demand: bool,
}

impl Victims {
    pub fn new(maps: &Maps) -> Result<Self> {
        Ok(Self {
            flows: maps.flows.clone(),
            flow_count: maps.census.clone(),
            settings: maps.settings.clone(),
            published: maps.victims.clone().context("the BPF map `victims` is missing")?,
            cursors: Cursors::of(maps)?,
            waiting: Vec::new(),
            published_len: 0,
            has_more: false,
            last_scan: None,
            in_demand: false,
        })
    }

    /// Whether the table was nearly full at the last [`refill`](Self::refill).
    pub fn are_in_demand(&self) -> bool {
        self.in_demand
    }

    pub fn refill(&mut self) -> Result<()> {
        let settings = self.settings.get()?;
        // The count dips below zero while two CPUs open and delete one flow.
        self.in_demand = self.flow_count.get()?.cast_signed() >= (settings.max_flows / 8 * 7).cast_signed();
        if !self.in_demand {
            (self.waiting, self.last_scan) = (Vec::new(), None);
            return Ok(());
        }
        let left = self.cursors.get(Cursor::Victims)?.cast_signed().max(0).cast_unsigned();
        let is_running_out = left <= self.published_len / 8;
        if self.is_scan_due(is_running_out) {
            self.scan(&settings)?;
        } else if !is_running_out || self.waiting.is_empty() {
            return Ok(());
        }
        self.publish()
    }

    fn is_scan_due(&self, is_running_out: bool) -> bool {
        let Some((ended, cost)) = self.last_scan else { return true };
        let rest = match self.waiting.is_empty() {
            true if self.has_more => Duration::ZERO,
            true if is_running_out && self.published_len > 0 => cost * SHORT_REST,
            _ => SHELF_LIFE.max(cost * REST),
        };
        ended.elapsed() >= rest
    }

    fn scan(&mut self, settings: &Settings) -> Result<()> {
        let (now, before) = (datapath::now(), cpu_time());
        self.waiting = Vec::new();
        let mut least = BinaryHeap::new();
        self.has_more = false;
        self.flows.scan(|&key, flow| {
            // Transit flows have a limit of their own, so evicting one makes no room.
            if flow.role() != Role::Front || flow.flags.has(FlowFlags::TRANSIT) {
                return;
            }
            let class =
                if settings.has_expired(flow, now) { Evict::Expired } else { Evict::class_of(flow, now) };
            if class >= Evict::Handshake {
                return;
            }
            let target = bytemuck::cast(Target { key, cookie: flow.cookie.into() });
            // A repeated SYN-ACK makes a half-open connection no younger.
            let time = if flow.state().is_active() { flow.opened } else { flow.seen };
            least.push(Victim { class, time, target });
            if least.len() >= MOST {
                least.pop();
                self.has_more = true;
            }
        })?;
        self.waiting = least.into_sorted_vec();
        self.waiting.reverse();
        self.last_scan = Some((Instant::now(), cpu_time().saturating_sub(before)));
        Ok(())
    }

    /// Replaces the datapath's list with the next victims.
    fn publish(&mut self) -> Result<()> {
        let next = self.waiting.split_off(self.waiting.len().saturating_sub(VICTIMS_LEN as usize));
        self.published_len = next.len() as u64;
        self.published.put_all((0..).zip(next.into_iter().map(|victim| bytemuck::cast(victim.target))))?;
        Ok(self.cursors.set(Cursor::Victims, self.published_len)?)
    }
}
