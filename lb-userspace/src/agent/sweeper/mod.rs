//! A thread that removes what has outlived its use. A large flow table thus delays no change to a Service.

mod affinity;
mod closing;
mod flows;
mod schedule;
mod stale;
mod translated;
mod usage;

use std::{
    collections::HashMap,
    io,
    sync::mpsc::{self, Receiver, RecvTimeoutError, Sender},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use lb_common::{FrontendKey, UsageKey};
use tracing::{debug, warn};

use self::{
    flows::FlowSweep,
    schedule::{Schedule, period_after},
    translated::TranslatedSweep,
    usage::UsageSweep,
};
use super::{served::Shared, supervisor::Supervisor, timer::cpu_time};

/// Long enough for a packet that chose its backend before a change to have opened its flow.
const PACKET_TIME: Duration = Duration::from_millis(10);

/// Why some flows may have to go now.
pub(super) enum Notice {
    /// These backends have stopped serving.
    Left(Vec<UsageKey>),
    /// The connections to these backends are to be closed.
    Close(Vec<UsageKey>),
    /// The pods' devices with these indexes have gone.
    PodsGone(Vec<u32>),
    /// The nftables tables are new, or say something new of UDP. They have lost these frontends.
    TablesChanged { removed: Vec<FrontendKey> },
    /// Any flow may be concerned.
    Anything,
}

/// The thread ends when this is dropped.
pub(super) struct Sweeper(Sender<Notice>);

impl Sweeper {
    /// `totals` says whether to add up what each Service has carried.
    pub fn start(shared: Shared, totals: bool, supervisor: &Supervisor) -> Result<Self> {
        let (sender, notices) = mpsc::channel();
        let worker = Worker {
            shared,
            schedule: Schedule::new(Instant::now()),
            totals_due: totals.then(Instant::now),
            unaffected: HashMap::new(),
            flows: FlowSweep::default(),
            translated: TranslatedSweep::default(),
            usage: UsageSweep::default(),
        };
        supervisor.spawn("sweeper", move || worker.run(&notices))?;
        Ok(Self(sender))
    }

    pub fn tell(&self, notice: Notice) {
        // Should the thread have stopped, the supervisor ends the agent.
        let _ = self.0.send(notice);
    }
}

struct Worker {
    shared: Shared,
    schedule: Schedule,
    /// When to add up each Service's totals, if they are wanted.
    totals_due: Option<Instant>,
    /// The backends that could have left during the last sweep with nothing to remove, since they had only
    /// established connections and no client's affinity. Each has the count of flows that it had ever been
    /// given. While that count stands still, its leaving calls for no sweep.
    unaffected: HashMap<UsageKey, u64>,
    flows: FlowSweep,
    translated: TranslatedSweep,
    usage: UsageSweep,
}

impl Worker {
    fn run(mut self, notices: &Receiver<Notice>) {
        loop {
            let others = [self.flows.recheck_at(), self.totals_due].into_iter().flatten();
            let wake = others.fold(self.schedule.next_sweep(), Instant::min);
            match notices.recv_timeout(wake.saturating_duration_since(Instant::now())) {
                Err(RecvTimeoutError::Disconnected) => return,
                Err(RecvTimeoutError::Timeout) => {}
                Ok(first) => {
                    let batch: Vec<_> = [first].into_iter().chain(notices.try_iter()).collect();
                    thread::sleep(PACKET_TIME);
                    for notice in batch {
                        self.take_notice(notice);
                    }
                }
            }
            self.do_what_is_due();
        }
    }

    fn take_notice(&mut self, notice: Notice) {
        match notice {
            Notice::Left(backends) => {
                for backend in &backends {
                    self.flows.backend_has_left(backend);
                }
                let needs_sweep = backends.iter().any(|backend| self.leaves_something_behind(backend));
                debug!("{} backends were removed; sweep needed: {needs_sweep}", backends.len());
                if needs_sweep {
                    self.schedule.request();
                }
            }
            Notice::Close(backends) => {
                if let Err(error) = closing::close_connections(&self.shared, backends) {
                    warn!("cannot close the connections to removed backends: {error}");
                }
            }
            Notice::PodsGone(devices) => self.schedule.add_gone_pods(devices),
            Notice::TablesChanged { removed } => {
                self.translated.tables_have_changed(removed);
                self.schedule.request();
            }
            Notice::Anything => self.schedule.request(),
        }
    }

    fn leaves_something_behind(&self, backend: &UsageKey) -> bool {
        if self.translated.remain_for(backend.service) {
            return true;
        }
        let Ok(Some(usage)) = self.shared.lock().maps.usage.get(backend) else { return false };
        let has_flows = usage.active != 0 || usage.inactive != 0;
        has_flows && self.unaffected.get(backend) != Some(&usage.connections)
    }

    fn do_what_is_due(&mut self) {
        let is_due = |time: Instant| time <= Instant::now();
        if self.flows.recheck_at().is_some_and(is_due)
            && let Err(error) = self.flows.recheck(&self.shared)
        {
            warn!("cannot remove stale flows: {error}");
        }
        if is_due(self.schedule.next_sweep()) {
            let swept = self.sweep();
            let (pruned, pruning_cost) = timed(|| self.translated.run(&self.shared));
            if let Err(error) = pruned {
                warn!("{error:#}");
            }
            match swept {
                Ok(cost) => self.schedule.succeeded(Instant::now(), cost + pruning_cost),
                Err(error) => {
                    warn!("cannot sweep the flow table: {error}");
                    self.schedule.failed(Instant::now());
                }
            }
        }
        if self.totals_due.is_some_and(is_due) {
            let (published, cost) = timed(|| usage::publish_totals(&self.shared));
            if let Err(error) = published {
                warn!("cannot add up the traffic of each Service: {error}");
            }
            self.totals_due = Some(Instant::now() + period_after(cost));
        }
    }

    /// Returns the CPU time that reading the maps took. Removing a flow costs the same whenever it is done.
    fn sweep(&mut self) -> io::Result<Duration> {
        let start = cpu_time();
        // These counts come first, so that a flow which the scan misses shows as a later one.
        let mut connections = HashMap::new();
        self.shared.maps().usage.scan(|&backend, usage| {
            connections.insert(backend, usage.connections);
        })?;
        let scan = self.flows.scan(&self.shared, self.schedule.gone_pods())?;
        self.shared.lock().flow_entries = scan.entries;
        self.translated.has_netfilter_flow = scan.has_netfilter_flow;
        let (removed, removal_cost) = timed(|| scan.remove_flows(&self.shared));
        let removed = removed?;
        self.usage.run(&self.shared, &scan.backends)?;
        let with_affinity = affinity::sweep(&self.shared)?;

        connections.retain(|backend, _| {
            scan.backends.get(backend).is_some_and(|flows| !flows.has_movable)
                && !with_affinity.contains(backend)
        });
        connections.shrink_to_fit();
        self.unaffected = connections;

        let cost = cpu_time().saturating_sub(start + removal_cost);
        debug!("swept {} entries of the flow table in {cost:?}, and removed {removed} flows", scan.entries);
        Ok(cost)
    }
}

/// Does `work`, and says how much CPU time it took.
fn timed<T>(work: impl FnOnce() -> T) -> (T, Duration) {
    let start = cpu_time();
    let result = work();
    (result, cpu_time().saturating_sub(start))
}
