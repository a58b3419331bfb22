//! `lbctl trace`: the datapath's events and drops, as they happen.

use std::{
    fs::{File, TryLockError},
    io::{self, Write},
    net::SocketAddr,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use aya::maps::{Map, MapData, RingBuf};
use jiff::Timestamp;
use lb_common::{Event, Reason, SECOND, Trace};
use serde::Serialize;

use super::{
    answer::Answer,
    filter::{Filter, Subject},
    names::{self, ServicePort},
    output::{BAD, GOOD, Output, PLAIN, Report, WARNING, note, paint},
    pods::Identity,
    units,
    wait::{Waiter, Wake},
};
use crate::{
    datapath::{self, Maps, Pins},
    host::inspect::Snapshot,
};

/// How long the datapath goes on tracing if this process is killed.
const LEASE: u64 = 3 * SECOND;
const RENEWAL: Duration = Duration::from_secs(1);
/// How long `--force` waits for the other trace to stop.
const FORCE_PATIENCE: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Options {
    /// Show only packets that were dropped or refused
    #[arg(long)]
    drops: bool,
    /// Stop after this many records
    #[arg(short, long, value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Stop after this many seconds
    #[arg(long, value_name = "SECONDS", value_parser = units::parse_seconds)]
    timeout: Option<Duration>,
    /// Stop the trace that is already running on this node
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    filter: Filter,
}

#[derive(Serialize)]
struct Record {
    time: Timestamp,
    /// An event's name, or else `refused` or `dropped` with a reason.
    event: &'static str,
    reason: Option<&'static str>,
    protocol: String,
    client: SocketAddr,
    address: SocketAddr,
    backend: Option<SocketAddr>,
    /// The backend's Pod and Node.
    #[serde(flatten)]
    identity: Identity,
    snat: bool,
    service: Option<ServicePort>,
    device: Option<String>,
}

pub fn run(options: &Options, pins: &Pins, out: &mut Output) -> Result<Answer> {
    let waiter = Waiter::new()?;
    let mut session = Session::start(pins, options.force)?;
    note("tracing; press Ctrl-C to stop");
    let end = options.timeout.map(|timeout| Instant::now() + timeout);
    let mut shown = 0;
    while !out.closed && options.count != Some(shown) && end.is_none_or(|end| Instant::now() < end) {
        session.renew_if_due(pins)?;
        let trace = session.next();
        // Signals are looked for after every record too, since a flood never leaves the buffer empty.
        let deadline = end.map_or(session.renewal, |end| end.min(session.renewal));
        if waiter.wait(Some(&session.ring), if trace.is_some() { Instant::now() } else { deadline })?
            == Wake::Quit
        {
            break;
        }
        let Some(trace) = trace.filter(|trace| trace.time >= session.started) else { continue };
        let record = session.describe(&trace)?;
        if options.admits(&trace, &record) {
            out.stream(&record)?;
            shown += 1;
        }
    }
    Ok((out.closed || options.count.is_none_or(|count| shown == count)).into())
}

impl Options {
    fn admits(&self, trace: &Trace, record: &Record) -> bool {
        let addresses: Vec<_> = [record.client, record.address].into_iter().chain(record.backend).collect();
        let subject = Subject {
            service: record.service.as_ref(),
            protocol: Some(trace.tuple.protocol),
            addresses: &addresses,
        };
        self.filter.admits(&subject) && (!self.drops || trace.reason != 0)
    }
}

/// The sole use of the ring buffer, which has one position for all its readers.
struct Session {
    maps: Maps,
    node: Snapshot,
    ring: RingBuf<MapData>,
    /// Records from before this time were meant for an earlier session.
    started: u64,
    renewal: Instant,
    /// What this session last wrote to the `tracing` map.
    lease: u64,
    _lock: File,
}

impl Session {
    fn start(pins: &Pins, force: bool) -> Result<Self> {
        let maps = Maps::open(pins)?;
        let lock = lock(pins, &maps, force)?;
        let ring = MapData::from_pin(pins.map(lb_common::maps::TRACES))
            .and_then(|map| RingBuf::try_from(Map::RingBuf(map)))
            .context("cannot open the trace ring buffer")?;
        let (node, started, renewal) = (Snapshot::take()?, datapath::now(), Instant::now() + RENEWAL);
        let mut session = Self { maps, node, ring, started, renewal, lease: 0, _lock: lock };
        while session.next().is_some_and(|trace| trace.time < started) {}
        session.extend_lease().context("cannot turn tracing on")?;
        Ok(session)
    }

    fn extend_lease(&mut self) -> io::Result<()> {
        self.lease = datapath::now() + LEASE;
        self.maps.tracing.set(&self.lease)
    }

    /// Also catches up with new devices, and with maps that the agent has replaced.
    fn renew_if_due(&mut self, pins: &Pins) -> Result<()> {
        if Instant::now() >= self.renewal {
            let maps = Maps::open(pins)?;
            if maps.traces.id() != self.maps.traces.id() {
                bail!("the datapath has been replaced: restart the trace");
            }
            if maps.tracing.get()? != self.lease {
                bail!("`lbctl trace --force` has stopped this trace");
            }
            (self.maps, self.node, self.renewal) = (maps, Snapshot::take()?, Instant::now() + RENEWAL);
            self.extend_lease()?;
        }
        Ok(())
    }

    fn next(&mut self) -> Option<Trace> {
        bytemuck::try_pod_read_unaligned(&self.ring.next()?).ok()
    }

    fn describe(&self, trace: &Trace) -> Result<Record> {
        let reason = Reason::from_code(trace.reason);
        let (service, backend) =
            (self.maps.names.get(&trace.service)?.map(Into::into), names::endpoint(trace.backend));
        let identity = backend.map(|it| Identity::read(&self.maps, service.as_ref(), it.ip())).transpose()?;
        Ok(Record {
            time: Timestamp::now() - Duration::from_nanos(datapath::now().saturating_sub(trace.time)),
            event: match reason {
                Some(reason) if reason.is_answered() => "refused",
                _ if trace.reason != 0 => "dropped",
                _ => Event::from_code(trace.event).map_or("unknown", Event::name),
            },
            reason: reason.map(Reason::name),
            protocol: names::protocol(trace.tuple.protocol),
            client: trace.tuple.sender().into(),
            address: trace.tuple.receiver().into(),
            backend,
            identity: identity.unwrap_or_default(),
            snat: trace.snat != 0,
            service,
            device: (trace.ifindex != 0).then(|| self.node.device_name(trace.ifindex)),
        })
    }
}

/// With `force`, it cancels the lease of the trace that has the lock, which notices at its next renewal.
fn lock(pins: &Pins, maps: &Maps, force: bool) -> Result<File> {
    let (lock, deadline) = (File::open(pins.maps())?, Instant::now() + FORCE_PATIENCE);
    loop {
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) if force && Instant::now() < deadline => maps.tracing.set(&0)?,
            Err(TryLockError::WouldBlock) if force => {
                bail!(
                    "the other `lbctl trace` is suspended or cannot write its output: kill it, or delete its Pod"
                )
            }
            Err(TryLockError::WouldBlock) => {
                bail!("another `lbctl trace` is running on this node: stop it first, or use --force")
            }
            locked => return Ok(locked.map(|()| lock).map_err(io::Error::from)?),
        }
        thread::sleep(RENEWAL / 10);
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // If this fails, the lease runs out.
        let _ = self.maps.tracing.set(&0);
    }
}

impl Report for Record {
    fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let style = match self.reason {
            Some(_) => BAD,
            None if self.event == Event::FlowOpened.name() => GOOD,
            None => WARNING,
        };
        let mut words = vec![format!("{} {} -> {}", self.protocol, self.client, self.address)];
        words.extend(self.backend.map(|backend| format!("=> {}", self.identity.label(backend))));
        if self.snat {
            words.push("SNAT".into());
        }
        words.extend(self.service.as_ref().map(ToString::to_string));
        words.extend(self.device.as_ref().map(|device| format!("on {device}")));
        let what = self.reason.map_or_else(|| self.event.into(), |reason| format!("{} {reason}", self.event));
        let time = self.time.strftime("%T%.3f");
        writeln!(out, "{time} {} {}", paint(style, format!("{what:21}")), paint(PLAIN, words.join(" ")))
    }
}
