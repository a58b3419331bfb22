//! Active health checks. Each target has a task on one thread, which reports only when its verdict changes.

mod probe;

use std::{collections::HashMap, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::Result;
use tokio::{
    sync::{
        Mutex,
        mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel},
    },
    task::{self, AbortHandle},
    time::{Instant, MissedTickBehavior, interval_at, sleep_until, timeout},
};
use tracing::info;

pub(super) use self::probe::http_status;
use crate::{
    background::Background,
    model::{ActiveCheck, Roster, ServiceName, printable},
};

/// So many results in a row change a target's verdict, either way.
const RESULTS_TO_CHANGE: u32 = 2;
/// A probe may take this long, or half the interval if that is longer.
const PATIENCE: Duration = Duration::from_secs(1);
/// Probes begin only at multiples of this, so that the thread wakes for several at once.
const STEP: Duration = Duration::from_millis(50);
/// The most probes that begin in one step. Beyond that, all intervals stretch.
const MOST_PROBES_IN_A_STEP: u32 = 100;
const MOST_TARGETS: usize = 16_384;
/// One Service leaves room for the others.
const MOST_TARGETS_OF_A_SERVICE: usize = MOST_TARGETS / 4;

/// A change in whether a target passes its check.
pub(super) struct Verdict {
    pub service: ServiceName,
    pub target: SocketAddr,
    /// `None` if it passes.
    pub failure: Option<String>,
    task: task::Id,
}

pub(super) struct Checks {
    thread: Background,
    services: HashMap<ServiceName, Checked>,
    /// How many tasks there are.
    count: usize,
    /// What the steps are counted from.
    epoch: Instant,
    budget: Arc<Mutex<Budget>>,
    sender: UnboundedSender<Verdict>,
    verdicts: UnboundedReceiver<Verdict>,
}

struct Checked {
    check: ActiveCheck,
    tasks: HashMap<SocketAddr, Task>,
    turn: Turn,
    /// Whether some of its targets have no task, for want of room.
    is_cut_short: bool,
}

/// Only the task that holds it waits for the budget, so Services share that equally whatever their size.
type Turn = Arc<Mutex<()>>;

/// It ends when this is dropped.
struct Task(AbortHandle);

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl Checks {
    pub fn start() -> Result<Self> {
        let (sender, verdicts) = unbounded_channel();
        let epoch = Instant::now();
        let budget = Arc::new(Mutex::new(Budget { step_ends: epoch, probes: 0 }));
        let thread = Background::start("checks")?;
        Ok(Self { thread, services: HashMap::new(), count: 0, epoch, budget, sender, verdicts })
    }

    /// Starts and stops the checks of a Service that has changed.
    pub fn update(&mut self, name: &ServiceName, roster: &Roster) {
        let earlier = self.services.remove(name);
        self.count -= earlier.as_ref().map_or(0, |it| it.tasks.len());
        let Some(check) = &roster.balancing.check else { return };
        let earlier = earlier.filter(|it| it.check == *check);
        let (mut tasks, turn) = earlier.map(|it| (it.tasks, it.turn)).unwrap_or_default();
        tasks.retain(|target, _| roster.targets.contains(target));

        let backends = roster.ports.iter().flat_map(|port| &port.backends);
        let is_failing: HashMap<_, _> =
            backends.map(|it| (check.target(it.address), it.failure.is_some())).collect();
        for &target in &roster.targets {
            let has_room = self.count + tasks.len() < MOST_TARGETS && tasks.len() < MOST_TARGETS_OF_A_SERVICE;
            // One that fails is always checked, or it could never return.
            if !tasks.contains_key(&target) && (is_failing[&target] || has_room) {
                tasks.insert(target, self.spawn(name, check, &turn, target, is_failing[&target]));
            }
        }
        self.count += tasks.len();
        let is_cut_short = tasks.len() < roster.targets.len();
        self.services.insert(name.clone(), Checked { check: check.clone(), tasks, turn, is_cut_short });
    }

    fn spawn(
        &self,
        name: &ServiceName,
        check: &ActiveCheck,
        turn: &Turn,
        target: SocketAddr,
        is_failing: bool,
    ) -> Task {
        // Each target has a phase of its own, on each node.
        let first = self.epoch.elapsed() + check.interval.mul_f64(fastrand::f64());
        let first =
            self.epoch + Duration::from_nanos_u128(first.as_nanos().next_multiple_of(STEP.as_nanos()));
        let watcher = Watcher {
            service: name.clone(),
            check: check.clone(),
            target,
            turn: turn.clone(),
            budget: self.budget.clone(),
            verdicts: self.sender.clone(),
        };
        Task(self.thread.handle().spawn(watcher.run(first, is_failing)).abort_handle())
    }

    /// Waits for a verdict of a check that still runs. Cancel-safe.
    pub async fn next(&mut self) -> Verdict {
        loop {
            let verdict = self.verdicts.recv().await.expect("this holds a sender");
            let task = self.services.get(&verdict.service).and_then(|it| it.tasks.get(&verdict.target));
            if task.is_some_and(|task| task.0.id() == verdict.task) {
                let (service, target) = (printable(&verdict.service.to_string()), verdict.target);
                match &verdict.failure {
                    Some(failure) => {
                        info!(%service, "{target} fails its health check: {}", printable(failure))
                    }
                    None => info!(%service, "{target} passes its health check again"),
                }
                return verdict;
            }
        }
    }

    /// What to say while there are too many targets.
    pub fn warning(&self) -> Option<String> {
        let is_cut_short = self.services.values().any(|it| it.is_cut_short);
        is_cut_short.then(|| {
            format!(
                "some backends are not health-checked: the limit is \
                 {MOST_TARGETS_OF_A_SERVICE} per Service and {MOST_TARGETS} in total"
            )
        })
    }
}

/// Limits the rate of all probes together.
struct Budget {
    step_ends: Instant,
    probes: u32,
}

impl Budget {
    /// Waits until another probe may begin. Tasks take the lock in turn, so none is starved.
    async fn take(&mut self) {
        if self.probes >= MOST_PROBES_IN_A_STEP {
            sleep_until(self.step_ends).await;
        }
        let now = Instant::now();
        if now >= self.step_ends {
            *self = Self { step_ends: now + STEP, probes: 0 };
        }
        self.probes += 1;
    }
}

/// Checks one target.
struct Watcher {
    service: ServiceName,
    check: ActiveCheck,
    target: SocketAddr,
    turn: Turn,
    budget: Arc<Mutex<Budget>>,
    verdicts: UnboundedSender<Verdict>,
}

impl Watcher {
    async fn run(self, first: Instant, is_failing: bool) {
        let mut ticks = interval_at(first, self.check.interval);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
        let patience = PATIENCE.max(self.check.interval / 2);
        let mut tally = Tally { is_failing, contrary_results: 0 };
        loop {
            ticks.tick().await;
            let turn = self.turn.lock().await;
            self.budget.lock().await.take().await;
            drop(turn);
            let failure = match timeout(patience, probe::send(&self.check.probe, self.target)).await {
                Ok(outcome) => outcome.err().map(|error| error.to_string()),
                Err(_) => Some(format!("no answer within {patience:?}")),
            };
            if tally.changes_with(failure.is_some()) {
                let verdict =
                    Verdict { service: self.service.clone(), target: self.target, failure, task: task::id() };
                // Nobody listens once the agent is stopping.
                let _ = self.verdicts.send(verdict);
            }
        }
    }
}

/// A verdict, and how many results in a row have spoken against it.
struct Tally {
    is_failing: bool,
    contrary_results: u32,
}

impl Tally {
    /// Takes in a result, and says whether it has changed the verdict.
    fn changes_with(&mut self, has_failed: bool) -> bool {
        self.contrary_results = if has_failed == self.is_failing { 0 } else { self.contrary_results + 1 };
        let changes = self.contrary_results == RESULTS_TO_CHANGE;
        if changes {
            *self = Self { is_failing: has_failed, contrary_results: 0 };
        }
        changes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_results_in_a_row_change_the_verdict() {
        let mut tally = Tally { is_failing: false, contrary_results: 0 };
        let changes =
            "x.x.xxx.x...".chars().map(|result| if tally.changes_with(result == 'x') { '!' } else { ' ' });
        assert_eq!(String::from_iter(changes), "     !    ! ");
    }
}
