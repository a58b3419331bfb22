//! Closes conntrack's entries as the datapath reports that their connections have ended.

use std::{
    os::fd::AsFd,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
        mpsc::SyncSender,
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use aya::maps::{MapData, RingBuf};
use lb_common::{ConntrackLease, Protocol, SECOND, State, Tuple};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::{connections::Connections, rules, zones::Zones};
use crate::{
    agent::faults::RepeatedError,
    datapath::{self, Cell, RawMap},
    host::{
        conntrack::{Change, Conntrack, Key},
        sysctl::{self, Timeouts},
    },
};

/// For so long after the agent has stopped, new TCP connections still take the fast path.
const LEASE: u64 = 5 * SECOND;
const RENEWAL: Duration = Duration::from_secs(1);
/// The pause after a batch of reports, so that a storm of resets does not wake the thread for each.
const BATCHING: Duration = Duration::from_millis(2);
/// The kernel puts this many bytes before each record.
const RECORD_HEADER: usize = 8;

pub(super) struct Closer {
    connections: Connections,
    conntrack: Conntrack,
    reports: RingBuf<MapData>,
    /// How many reports the ring buffer holds.
    capacity: usize,
    lease: Cell<ConntrackLease>,
    has_leaks: Arc<AtomicBool>,
    zones: Zones,
    wake_sweep: SyncSender<()>,
    /// `None` while conntrack is not loaded.
    timeouts: Option<Timeouts>,
}

impl Closer {
    pub fn new(
        connections: Connections,
        ended: &RawMap,
        lease: Cell<ConntrackLease>,
        has_leaks: Arc<AtomicBool>,
        zones: Zones,
        wake_sweep: SyncSender<()>,
    ) -> Result<Self> {
        let map = MapData::from_fd(ended.as_fd().try_clone_to_owned()?)?;
        let reports = RingBuf::try_from(aya::maps::Map::RingBuf(map));
        Ok(Self {
            connections,
            conntrack: Conntrack::connect()?,
            reports: reports.context("cannot open the ring buffer of closed connections")?,
            capacity: ended.shape().capacity as usize / (RECORD_HEADER + size_of::<Tuple>()),
            lease,
            has_leaks,
            zones,
            wake_sweep,
            timeouts: None,
        })
    }

    pub fn run(mut self) {
        let (mut lease_error, mut closing_error) = (RepeatedError::default(), RepeatedError::default());
        loop {
            let renewed = self.renew_lease().context("new TCP connections cannot use the fast path");
            lease_error.log(renewed);
            let renewal = Instant::now() + RENEWAL;
            while let Some(left) = renewal.checked_duration_since(Instant::now()) {
                let mut sources = [PollFd::new(self.reports.as_fd(), PollFlags::POLLIN)];
                if poll(&mut sources, PollTimeout::try_from(left).unwrap_or(PollTimeout::MAX)) == Ok(1) {
                    closing_error.log(self.close_reported());
                }
                thread::sleep(BATCHING);
            }
        }
    }

    /// Lets new connections take the fast path, provided that their entries can be closed.
    fn renew_lease(&mut self) -> Result<()> {
        self.timeouts = sysctl::conntrack_timeouts();
        let reachable = if self.timeouts.is_some() { self.conntrack.ping() } else { Ok(()) };
        let until = if reachable.is_ok() { datapath::now() + LEASE } else { 1 };
        self.lease
            .set(&ConntrackLease { until, has_leaks: self.has_leaks.load(Ordering::Relaxed).into() })?;
        reachable
    }

    /// Empties the ring buffer. An agent that cannot keep up stays here, and so loses its lease until it can.
    fn close_reported(&mut self) -> Result<()> {
        let (mut outcome, mut count) = (Ok(()), 0);
        while let Some(tuple) = self.reports.next().map(|record| bytemuck::pod_read_unaligned(&record)) {
            outcome = outcome.and(self.close(&tuple));
            count += 1;
        }
        if count + 1 >= self.capacity {
            // Reports may have been lost. If the channel is full, the sweep has been told already.
            let _ = self.wake_sweep.try_send(());
        }
        outcome
    }

    fn close(&mut self, tuple: &Tuple) -> Result<()> {
        let Some(timeouts) = self.timeouts else { return Ok(()) };
        let is_reused = match self.connections.find(tuple)? {
            Some(connection) => !connection.state.is_over() && connection.state != State::Dead,
            None => self.connections.is_non_service(tuple)?,
        };
        if is_reused {
            return self.follow_new_backend(tuple);
        }
        self.zones
            .all()
            .into_iter()
            .try_for_each(|zone| self.close_entry(Key { tuple: *tuple, zone }, &timeouts))
    }

    /// Deletes an entry that would take the tuple's new flow to the backend of the old one.
    ///
    /// For TCP the datapath does that itself, with a reset.
    fn follow_new_backend(&mut self, tuple: &Tuple) -> Result<()> {
        let backend = self.connections.named_backend(tuple)?;
        let Some(backend) = backend.filter(|_| tuple.protocol != Protocol::Tcp as u8) else { return Ok(()) };
        for zone in self.zones.all() {
            let key = Key { tuple: *tuple, zone };
            if let Some(entry) =
                self.conntrack.get(&key)?.filter(|entry| entry.reply.sender() != backend.into())
            {
                self.conntrack.delete(&key, Some(entry.id))?;
            }
        }
        Ok(())
    }

    /// Does nothing if the key's zone has no such entry.
    fn close_entry(&mut self, key: Key, timeouts: &Timeouts) -> Result<()> {
        let tuple = &key.tuple;
        if tuple.protocol != Protocol::Tcp as u8 {
            return self.conntrack.delete(&key, None);
        }
        // The entry is closed and not deleted, so that segments that are still on their way do not start another.
        self.conntrack.change(&key, Change::Close { timeout: timeouts.close })?;

        // The client may have connected again from the same port since the check above.
        if let Some(connection) = self.connections.find(tuple)?.filter(|it| it.state == State::Established)
            && let Some(entry) = self.conntrack.get(&key)?
            && let Some(change) = rules::correction(&entry, &connection, timeouts, datapath::now())
        {
            self.conntrack.change(&key, change)?;
        }
        Ok(())
    }
}
