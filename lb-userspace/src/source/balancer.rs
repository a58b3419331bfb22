//! Resolves a Service with its Pods' weights and the results of its health checks, and warns of what looks unintended.

use std::collections::{BTreeSet, HashMap};
use std::net::SocketAddr;

use lb_common::{BackendState, Scheduler};

use super::entry::Entry;
use super::pods::PodWeights;
use crate::config::{Config, Mode};
use crate::model::{
    Criteria, Descriptions, Failures, Node, PortWithoutBackends, Problem, Roster, RosterPort, Service,
    ServiceName, Slice, Unresolved, Update, resolve_by,
};

/// For one Service. Each becomes an Event.
const MOST_BAD_LABELS: usize = 5;

/// What an update says of its Services besides their ports.
#[derive(Default)]
pub(crate) struct Assessment {
    pub rosters: Vec<(ServiceName, Roster)>,
    pub descriptions: Descriptions,
    pub problems: Vec<Problem>,
}

pub(super) struct Balancer {
    default_scheduler: Scheduler,
    is_ipvs_mode: bool,
    is_standalone: bool,
    pub pods: PodWeights,
    failures: HashMap<ServiceName, Failures>,
    /// That of the Services that have been resolved since it was last taken.
    pub assessment: Assessment,
}

impl Balancer {
    pub fn new(config: &Config) -> Self {
        Self {
            default_scheduler: config.scheduler,
            is_ipvs_mode: config.mode == Mode::Ipvs,
            is_standalone: config.manifests.is_some(),
            pods: PodWeights::default(),
            failures: HashMap::new(),
            assessment: Assessment::default(),
        }
    }

    /// Notes how one of a Service's targets fails its check, or that it passes.
    pub fn set_failure(&mut self, service: ServiceName, target: SocketAddr, failure: Option<String>) {
        let failures = self.failures.entry(service).or_default();
        match failure {
            Some(failure) => failures.insert(target, failure),
            None => failures.remove(&target),
        };
    }

    /// Adds a Service to `update`, also if it has gone.
    pub fn resolve(&mut self, name: ServiceName, entry: Option<&Entry>, node: &Node, update: &mut Update) {
        let failures = self.failures.remove(&name).unwrap_or_default();
        let Some((entry, service)) = entry.and_then(|entry| Some((entry, entry.service.as_ref()?))) else {
            self.assessment.rosters.push((name.clone(), Roster::default()));
            self.assessment.descriptions.add(&name, &[], Vec::new());
            return update.services.push((name, Default::default()));
        };
        let balancing = entry.balancing.as_deref().cloned().unwrap_or_default();
        let mut criteria = Criteria { balancing, failures, udp_leaves_terminating: self.is_ipvs_mode };
        // Without a cluster, `Local` is how to keep the client's address, and a server belongs to no node.
        let unplaced_are_local = self.is_standalone && (service.external_local || service.internal_local);
        let pod_weight = |pod: &str| self.pods.weight(&name.namespace, pod);
        let slices: Vec<_> =
            entry.slices.iter().flat_map(|it| it.by_weight(pod_weight, unplaced_are_local)).collect();
        let slices = slices.iter().map(AsRef::as_ref);

        let mut roster = Roster::new(service, slices.clone(), node, &criteria);
        // A target that is no longer checked would never be seen to pass.
        if criteria.failures.extract_if(|target, _| !roster.targets.contains(target)).count() > 0 {
            roster = Roster::new(service, slices.clone(), node, &criteria);
        }
        let warnings = self.bad_labels(&name, entry).chain(self.ignored_weights(service, slices.clone()));
        let problem = |(reason, message)| Problem { service: name.clone(), reason, message };
        let problems: Vec<_> = warnings.chain(roster_warnings(&roster)).map(problem).collect();
        self.assessment.problems.extend(problems);
        self.assessment.rosters.push((name.clone(), roster));

        let mut empty_ports = Vec::new();
        match Unresolved::if_large(service, slices.clone(), node, &criteria) {
            Some(large) => update.unresolved.push((name.clone(), large)),
            None => {
                let resolved = resolve_by(service, slices.clone(), node, &criteria);
                empty_ports = PortWithoutBackends::find_all(service, slices, &resolved);
                update.services.push((name.clone(), resolved));
            }
        }
        self.assessment.descriptions.add(&name, &entry.named_endpoints(), empty_ports);
        if !criteria.failures.is_empty() {
            self.failures.insert(name, criteria.failures);
        }
    }

    fn bad_labels(&self, name: &ServiceName, entry: &Entry) -> impl Iterator<Item = Warning> + use<> {
        let error = |pod| Some((pod, self.pods.label(&name.namespace, pod)?.as_ref().err()?));
        let bad: BTreeSet<_> = entry.pods().filter_map(error).collect();
        let warning =
            |(pod, why)| ("InvalidLabel", format!("Pod {pod}: label viplane/weight: {why}; ignoring it"));
        bad.into_iter().take(MOST_BAD_LABELS).map(warning).collect::<Vec<_>>().into_iter()
    }

    fn ignored_weights<'a>(
        &self,
        service: &Service,
        slices: impl Iterator<Item = &'a Slice>,
    ) -> Option<Warning> {
        let scheduler = service.scheduler.unwrap_or(self.default_scheduler);
        let mut weights = slices.filter(|it| it.weight != 0 && !it.endpoints.is_empty()).map(|it| it.weight);
        let first = weights.next()?;
        let instead = if scheduler == Scheduler::LeastConnections { "wlc" } else { "wrr" };
        (scheduler.ignores_weights() && weights.any(|weight| weight != first)).then(|| {
            let message = format!(
                "the backends have different weights, which the scheduler {scheduler} ignores: annotate the Service \
                 with viplane/scheduler={instead}"
            );
            ("WeightsIgnored", message)
        })
    }
}

/// An Event's reason and message.
type Warning = (&'static str, String);

fn roster_warnings(roster: &Roster) -> impl Iterator<Item = Warning> {
    use BackendState::{Draining, LastResort, Serving};
    let first_port = |is_affected: fn(&RosterPort) -> bool| {
        let port = roster.ports.iter().find(|port| is_affected(port))?;
        Some(if port.name.is_empty() { String::new() } else { format!(" of port {}", port.name) })
    };
    let drained =
        first_port(|port| port.has(Draining) && !port.has(Serving) && !port.has(LastResort)).map(|port| {
            let message = format!("every ready backend{port} has weight 0, so new connections are refused");
            ("AllBackendsDraining", message)
        });
    let failing = first_port(|port| port.has(LastResort) && !port.has(Serving)).map(|port| {
        let message = format!(
            "every backend{port} fails its health check, so all of them are used: run \
             `lbctl services` on the node to see why they fail"
        );
        ("AllHealthChecksFailing", message)
    });
    let too_large = roster.is_cut_short.then(|| {
        let message = format!(
            "its ports have more than {} endpoints in total, so health checks, slow start and \
             viplane/close-removed-after do not apply to some of them",
            Roster::MOST_ENDPOINTS
        );
        ("TooManyEndpoints", message)
    });
    [drained, failing, too_large].into_iter().flatten()
}
