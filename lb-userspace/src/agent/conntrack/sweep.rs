//! Compares all of conntrack's lasting entries with the flows, and corrects them.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
        mpsc::{Receiver, RecvTimeoutError},
    },
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use lb_common::{Counters, Path};

use super::{
    connections::{Connection, Connections},
    leaks::Leaks,
    rules,
    zones::Zones,
};
use crate::{
    agent::{faults::RepeatedError, timer::cpu_time},
    datapath::{self, Cell},
    host::{
        conntrack::{Change, Conntrack, Entry, Status},
        sysctl::{self, Timeouts},
    },
};

/// How often to consider a sweep.
const TICK: Duration = Duration::from_secs(1);
/// Sweeps take one part in so many of a CPU, unless a timeout calls for more.
const REST: u32 = 100;
/// At least this many sweeps fall within the shortest timeout that conntrack may have given in error.
const SWEEPS_PER_TIMEOUT: u32 = 3;

pub(super) struct Sweep {
    connections: Connections,
    counters: Cell<Counters>,
    /// One socket is busy with the dump while the other makes changes.
    writer: Conntrack,
    leaks: Option<Leaks>,
    has_leaks: Arc<AtomicBool>,
    zones: Zones,
    /// How many packets had been carried before the last sweep, if that one left nothing to do.
    settled_at: Option<u64>,
}

impl Sweep {
    pub fn new(connections: Connections, counters: Cell<Counters>, leaks: Option<Leaks>) -> Result<Self> {
        let has_leaks = Arc::new(AtomicBool::new(leaks.is_some()));
        Ok(Self {
            connections,
            counters,
            writer: Conntrack::connect()?,
            leaks,
            has_leaks,
            zones: Zones::new(),
            settled_at: None,
        })
    }

    /// Turns false once the leaks of layout 1's agent have been cleared.
    pub fn has_leaks(&self) -> Arc<AtomicBool> {
        self.has_leaks.clone()
    }

    /// The zones in which sweeps have found the entries of flows.
    pub fn zones(&self) -> Zones {
        self.zones.clone()
    }

    /// Sweeps at once, since connections may have ended while no agent ran, and then from time to time.
    pub fn run(mut self, wakes: &Receiver<()>) {
        let (mut last, mut rest) = (Instant::now(), Duration::ZERO);
        let mut error = RepeatedError::default();
        loop {
            if let Some(timeouts) = sysctl::conntrack_timeouts()
                && last.elapsed() >= rest.min(longest_rest(&timeouts))
            {
                let before = cpu_time();
                error.log(
                    self.sweep(&timeouts)
                        .context("cannot update the conntrack entries of fast-path connections"),
                );
                (last, rest) = (Instant::now(), cpu_time().saturating_sub(before) * REST);
            }
            match wakes.recv_timeout(TICK) {
                Ok(()) => rest = Duration::ZERO,
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    fn sweep(&mut self, timeouts: &Timeouts) -> Result<()> {
        let counters = self.counters.each_cpu()?;
        let carried = |path: Path| counters.iter().map(|it| it.paths[path as usize]).sum::<u64>();
        let fast = carried(Path::Tc) + carried(Path::Xdp);
        let packets = fast + carried(Path::Stack);
        if self.leaks.is_none() && (fast == 0 || self.settled_at == Some(packets)) {
            return Ok(());
        }
        let (mut outcome, mut settled) = (Ok(()), true);
        Conntrack::connect()?.scan(Status::ASSURED, |entry| match self.examine(&entry, timeouts) {
            Ok(is_final) => settled &= is_final,
            Err(error) => outcome = Err(error),
        })?;
        if let Some(leaks) = self.leaks.take() {
            leaks.log();
            self.has_leaks.store(false, Ordering::Relaxed);
        }
        self.settled_at = (settled && outcome.is_ok()).then_some(packets);
        outcome
    }

    /// Corrects one entry. Returns false if its connection is too busy for its timeout to be judged.
    fn examine(&mut self, entry: &Entry, timeouts: &Timeouts) -> Result<bool> {
        let is_tcp = entry.key.tuple.protocol == lb_common::Protocol::Tcp as u8;
        if is_tcp && entry.tcp_state.is_none() {
            return Ok(true);
        }
        let Some(connection) = self.connections.find(&entry.key.tuple)? else {
            if let Some(leaks) = &mut self.leaks {
                leaks.clear(entry, &self.connections, &mut self.writer, timeouts)?;
            }
            return Ok(true);
        };
        self.zones.add(entry.key.zone);
        let now = datapath::now();
        let Some(change) = rules::correction(entry, &connection, timeouts, now) else {
            return Ok(rules::idle_seconds(&connection, now) > 0);
        };
        self.writer.change(&entry.key, change)?;
        self.undo_if_overtaken(entry, &connection, change, timeouts)
    }

    /// A packet may have crossed conntrack between the judgement and the change. After a FIN, for one, the entry
    /// would be left closing with the timeout of an open connection. Returns false if a packet did.
    fn undo_if_overtaken(
        &mut self,
        entry: &Entry,
        judged: &Connection,
        change: Change,
        timeouts: &Timeouts,
    ) -> Result<bool> {
        let later = self.connections.find(&entry.key.tuple)?;
        if later.is_some_and(|later| (later.state, later.seen) == (judged.state, judged.seen)) {
            return Ok(true);
        }
        let undo = match (change, later) {
            (Change::Timeout(_), _) => Some(Change::Timeout(entry.timeout.min(timeouts.unacknowledged))),
            (_, Some(later)) => {
                let entry = self.writer.get(&entry.key)?;
                entry.and_then(|entry| rules::correction(&entry, &later, timeouts, datapath::now()))
            }
            (_, None) => None,
        };
        if let Some(undo) = undo {
            self.writer.change(&entry.key, undo)?;
        }
        Ok(false)
    }
}

fn longest_rest(timeouts: &Timeouts) -> Duration {
    Duration::from_secs(timeouts.unacknowledged.min(timeouts.max_retrans).into()) / SWEEPS_PER_TIMEOUT
}
