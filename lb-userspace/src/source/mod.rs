//! Where Services come from: an API server or manifests. Only this module names Kubernetes' types.
//!
//! Watchers on a thread of their own convert objects and put them in one store, which marks the
//! Services they touch. The agent takes whatever is marked, so changes coalesce without a queue.

mod annotations;
mod api;
mod balancer;
mod check;
mod convert;
mod entry;
mod item;
mod lifeline;
mod manifests;
mod node_label;
mod peers;
mod pods;
mod report;
mod shared;
mod store;
#[cfg(test)]
mod tests;
mod wire;

use std::collections::HashSet;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
pub(crate) use api::register_client_metrics;
use tokio::time::{Instant, timeout_at};

use self::api::Event;
pub(crate) use self::balancer::Assessment;
use self::item::Kind;
use self::lifeline::Lifeline;
pub(crate) use self::node_label::NodeLabel;
use self::report::Reporter;
use self::shared::{Readiness, Shared};
use crate::background::Background;
use crate::config::Config;
use crate::model::{Placement, Problem, Resolved, ServiceName, Update, printable};

/// When to say what the first update is waiting for, and how often after that.
const FIRST_REMINDER: Duration = Duration::from_secs(10);
const REMINDER: Duration = Duration::from_secs(60);

const KEPT_LAST_ENDPOINTS: &str = "KeptLastEndpoints";
/// The problems for which each node makes an Event of its own. For any other, all nodes share one.
const PROBLEMS_OF_ONE_NODE: [&str; 1] = ["FailedToStartServiceHealthcheck"];

/// A stream of updates to this node's Services.
pub struct Source {
    shared: Arc<Shared>,
    reporter: Reporter,
    lifeline: Lifeline,
    node_name: String,
    /// When to say next what is awaited. `None` once the first update is out.
    reminder: Option<Instant>,
    /// Whether the latest update is the first.
    is_first_update: bool,
    /// Those of the Services in the latest update.
    placements: Vec<(ServiceName, Placement)>,
    assessment: Assessment,
    _watchers: Background,
}

impl Source {
    /// Starts watching. Bad credentials or manifests are an error; an API server that is down is not.
    pub async fn start(config: &Config) -> Result<Self> {
        Self::start_with_silence_limit(config, api::SILENCE_LIMIT).await
    }

    async fn start_with_silence_limit(config: &Config, silence_limit: Duration) -> Result<Self> {
        let shared = Arc::new(Shared::new(config));
        let watchers = Background::start("source")?;
        let (events, lifeline) = match &config.manifests {
            Some(path) => {
                watchers.spawn_vital(manifests::Manifests::load(path, config, shared.clone())?.follow());
                (None, Lifeline::default())
            }
            None => {
                let (events, urls) = api::start(config, &shared, &watchers, silence_limit).await?;
                (Some(events), Lifeline::new(urls))
            }
        };
        Ok(Self {
            shared,
            reporter: Reporter::new(events),
            lifeline,
            node_name: config.node_name.clone(),
            reminder: Some(Instant::now() + FIRST_REMINDER),
            is_first_update: true,
            placements: Vec::new(),
            assessment: Assessment::default(),
            _watchers: watchers,
        })
    }

    /// Fails if the kubeconfig cannot be used. It sends no request.
    pub(crate) async fn check_kubeconfig(config: &Config) -> Result<()> {
        api::check_kubeconfig(config).await
    }

    /// Waits for changes, and returns all there are, sorted by Service. Cancel-safe.
    ///
    /// The first update holds every Service, and comes only once they have been listed in full.
    pub async fn next(&mut self) -> Update {
        while let Some(wake) = self.wait_for_start() {
            let _ = timeout_at(wake, self.shared.changed.notified()).await;
        }
        self.is_first_update = self.reminder.take().is_some();
        loop {
            if let Some(update) = self.take() {
                return update;
            }
            self.shared.changed.notified().await;
        }
    }

    /// The placements of the Services in the latest update.
    pub(crate) fn take_placements(&mut self) -> Vec<(ServiceName, Placement)> {
        std::mem::take(&mut self.placements)
    }

    /// That of the Services in the latest update.
    pub(crate) fn take_assessment(&mut self) -> Assessment {
        std::mem::take(&mut self.assessment)
    }

    /// Says how one of a Service's targets fails its health check, or that it passes. The next update follows that.
    pub(crate) fn set_failure(&self, service: ServiceName, target: SocketAddr, failure: Option<String>) {
        self.shared.edit(|state| state.store.set_failure(service, target, failure));
    }

    /// Has every manifest file read again, whether or not it seems to have changed.
    pub(crate) fn reload(&self) {
        self.shared.reload_requested.notify_one();
    }

    /// For each manifest file that is rejected in whole or in part, its first error.
    pub(crate) fn rejections(&self) -> Vec<String> {
        self.shared.lock().rejections.clone()
    }

    /// Whether changes to the weights of Pods would now go unnoticed.
    pub(crate) fn has_lost_pods(&self) -> bool {
        self.shared.lock().lost[Kind::Pod as usize]
    }

    /// Whether changes to Services or their endpoints would now go unnoticed.
    pub fn is_cut_off(&self) -> bool {
        let lost = self.shared.lock().lost;
        lost[Kind::Service as usize] || lost[Kind::Slice as usize]
    }

    /// Tells a Service's owner of a problem. Repeating it has no further effect while the problem lasts.
    pub fn report(&self, service: &ServiceName, reason: &'static str, message: String) {
        let problem = Problem { service: service.clone(), reason, message };
        if self.reporter.is_news(&problem) {
            let uid = self.shared.lock().store.uid(service).into();
            self.tell(problem, uid);
        }
    }

    /// Reports the `problems` that applying `update` has shown, and notes which earlier ones have ended.
    ///
    /// A problem has ended if its Service was updated without showing it again.
    /// `is_solved` knows those that a change to another Service has ended.
    pub(crate) fn report_update(
        &self,
        update: &Update,
        problems: Vec<Problem>,
        is_solved: impl Fn(&Problem) -> bool,
    ) {
        let shown: HashSet<_> = problems.iter().map(|it| (&it.service, &it.message)).collect();
        let updated: HashSet<_> = update.services.iter().map(|(name, _)| name).collect();
        self.reporter.forget(|told| {
            told.reason != KEPT_LAST_ENDPOINTS
                && !shown.contains(&(&told.service, &told.message))
                && (updated.contains(&told.service) || is_solved(told))
        });
        for Problem { service, reason, message } in problems {
            self.report(&service, reason, message);
        }
    }

    fn tell(&self, problem: Problem, uid: String) {
        let of_this_node = PROBLEMS_OF_ONE_NODE.contains(&problem.reason);
        self.reporter.tell(Event { problem, uid, of_this_node, found_at_start: self.is_first_update });
    }

    /// When to look again, if the first update has to wait.
    fn wait_for_start(&mut self) -> Option<Instant> {
        let (now, reminder) = (Instant::now(), self.reminder.as_mut()?);
        let readiness = self.shared.lock().readiness(now);
        let node = &self.node_name;
        match readiness {
            Readiness::Ready => None,
            Readiness::WithoutNode => {
                tracing::warn!(%node, "continuing without the Node's addresses: check that \
                     --hostname-override matches the Node's name");
                None
            }
            Readiness::Waiting(what, until) => {
                if now >= *reminder {
                    tracing::warn!(%node, "still waiting for {what}; the datapath is not changed until then");
                    *reminder = now + REMINDER;
                }
                Some(until.map_or(*reminder, |until| until.min(*reminder)))
            }
        }
    }

    fn take(&mut self) -> Option<Update> {
        let mut state = self.shared.lock();
        for notice in state.store.take_notices() {
            match notice.service {
                Some(service) => {
                    let uid = state.store.uid(&service).into();
                    let problem = Problem { service, reason: notice.reason, message: notice.message };
                    self.tell(problem, uid);
                }
                None => tracing::warn!("{}", printable(&notice.message)),
            }
        }
        state.store.follow_pod_weights();
        if !self.is_first_update && !state.store.has_changes() {
            return None;
        }
        self.placements = state.store.changed_placements();
        let mut update = state.store.take_update();
        self.assessment = state.store.take_assessment();
        let advertised = state.advertised;
        drop(state);
        if self.lifeline.protect(&mut update, advertised) {
            let message = "no endpoint is usable; keeping the last known endpoints, because the agent reaches the API server through them";
            self.report(&lifeline::name(), KEPT_LAST_ENDPOINTS, message.into());
        } else if find(&update, &lifeline::name()).is_some() {
            self.reporter.forget(|told| told.reason == KEPT_LAST_ENDPOINTS);
        }
        self.reporter.forget(|told| find(&update, &told.service).is_some_and(|it| it.ports.is_empty()));
        Some(update)
    }
}

fn find<'a>(update: &'a Update, service: &ServiceName) -> Option<&'a Resolved> {
    let index = update.services.binary_search_by(|(name, _)| name.cmp(service)).ok()?;
    Some(&update.services[index].1)
}
