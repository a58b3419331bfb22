//! kube-proxy's metrics, under its names and with its labels and buckets.

use std::collections::HashMap;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, SystemTime};

use hyper::StatusCode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family as Labelled;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};

use crate::model::{Family, Resolved, ServiceName, Update};

/// A metric with `N` labels.
type By<const N: usize, M> = Labelled<[(&'static str, &'static str); N], M>;
type Time = Gauge<f64, AtomicU64>;
/// Service ports that have a `Local` policy and no local endpoint, by family and then by policy.
type WithoutLocal = [[i64; 2]; 2];

const POLICIES: [&str; 2] = ["internal", "external"];

/// One sync covers both families, so both get each observation.
fn each_family<M>(metric: &By<1, M>, record: impl Fn(&M)) {
    for family in Family::ALL {
        record(&metric.get_or_create(&[("ip_family", family.name())]));
    }
}

fn add<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
    let metric = M::default();
    registry.register(format!("kubeproxy_{name}"), help, metric.clone());
    metric
}

/// A series that exists from the start lets `rate` see its first observation.
fn add_histogram(
    registry: &mut Registry,
    name: &str,
    help: &str,
    new: fn() -> Histogram,
) -> By<1, Histogram> {
    let metric = By::new_with_constructor(new);
    each_family(&metric, |_| ());
    registry.register(format!("kubeproxy_{name}_duration_seconds"), help, metric.clone());
    metric
}

fn sync_buckets() -> Histogram {
    Histogram::new(exponential_buckets(0.001, 2.0, 15))
}

fn programming_buckets() -> Histogram {
    let whole = (1..60).chain((60..120).step_by(5)).chain((120..=300).step_by(30));
    Histogram::new([0.25, 0.5].into_iter().chain(whole.map(f64::from)))
}

fn set_to_now(time: &Time) {
    time.set(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64());
}

/// Counts the answers of `/healthz` or `/livez`.
pub(super) struct Probes {
    passed: Counter,
    failed: Counter,
}

impl Probes {
    pub fn new(registry: &mut Registry, path: &str) -> Self {
        let family: By<1, Counter> = add(
            registry,
            &format!("proxy_{path}"),
            &format!("Responses to /{path} requests, by HTTP status code"),
        );
        // The family has a lock, which a scrape takes too. Its counters have none.
        let [passed, failed] = ["200", "503"].map(|code| family.get_or_create(&[("code", code)]).clone());
        Self { passed, failed }
    }

    pub fn count(&self, status: StatusCode) {
        let counter = if status.is_success() { &self.passed } else { &self.failed };
        counter.inc();
    }
}

/// The changes to one kind of object.
struct Changes {
    total: Counter,
    pending: Gauge,
}

impl Changes {
    fn new(registry: &mut Registry, kind: &str) -> Self {
        let name = format!("sync_proxy_rules_{kind}_changes");
        Self {
            total: add(registry, &name, &format!("Total number of {kind} changes")),
            pending: add(
                registry,
                &format!("{name}_pending"),
                &format!("Number of {kind} changes that are not yet applied"),
            ),
        }
    }

    fn queue(&self, count: u64) {
        self.total.inc_by(count);
        self.pending.inc_by(count as i64);
    }
}

pub(super) struct Syncs {
    all: By<1, Histogram>,
    full: By<1, Histogram>,
    partial: By<1, Histogram>,
    programming: By<1, Histogram>,
    last_queued: By<1, Time>,
    last_synced: By<1, Time>,
    services: Changes,
    endpoints: Changes,
    no_local_endpoints: By<2, Gauge>,
    /// What each Service adds to `no_local_endpoints`, if anything.
    without_local: HashMap<ServiceName, WithoutLocal>,
    synced_before: bool,
}

impl Syncs {
    pub fn new(r: &mut Registry) -> Self {
        let this = Self {
            all: add_histogram(r, "sync_proxy_rules", "Duration of each sync", sync_buckets),
            full: add_histogram(r, "sync_full_proxy_rules", "Duration of the first sync", sync_buckets),
            partial: add_histogram(
                r,
                "sync_partial_proxy_rules",
                "Duration of each sync after the first",
                sync_buckets,
            ),
            programming: add_histogram(
                r,
                "network_programming",
                "Time from a change to a Pod until it takes effect on this node",
                programming_buckets,
            ),
            last_queued: add(
                r,
                "sync_proxy_rules_last_queued_timestamp_seconds",
                "Unix time at which the last change was received",
            ),
            last_synced: add(
                r,
                "sync_proxy_rules_last_timestamp_seconds",
                "Unix time at which the last sync finished",
            ),
            services: Changes::new(r, "service"),
            endpoints: Changes::new(r, "endpoint"),
            no_local_endpoints: add(
                r,
                "sync_proxy_rules_no_local_endpoints_total",
                "Service ports with a Local policy and no endpoint on this node",
            ),
            without_local: HashMap::new(),
            synced_before: false,
        };
        each_family(&this.last_queued, |_| ());
        each_family(&this.last_synced, |_| ());
        this.add_without_local(WithoutLocal::default(), 1);
        this
    }

    pub fn queued(&self, update: &Update) {
        each_family(&self.last_queued, set_to_now);
        self.services.queue(update.service_changes);
        self.endpoints.queue(update.endpoint_changes);
    }

    pub fn synced(&mut self, update: &Update, took: Duration) {
        let extent =
            if std::mem::replace(&mut self.synced_before, true) { &self.partial } else { &self.full };
        for histogram in [&self.all, extent] {
            each_family(histogram, |it| it.observe(took.as_secs_f64()));
        }
        for (time, family) in update.triggered.iter().zip(&update.triggered_families) {
            if let Ok(latency) = time.elapsed() {
                self.programming
                    .get_or_create(&[("ip_family", family.name())])
                    .observe(latency.as_secs_f64());
            }
        }
        self.services.pending.set(0);
        self.endpoints.pending.set(0);
        for (name, resolved) in &update.services {
            if let Some(old) = self.without_local.remove(name) {
                self.add_without_local(old, -1);
            }
            let new = without_local(resolved);
            if new != WithoutLocal::default() {
                self.add_without_local(new, 1);
                self.without_local.insert(name.clone(), new);
            }
        }
    }

    pub fn checked(&self, took: Duration) {
        each_family(&self.all, |it| it.observe(took.as_secs_f64()));
    }

    pub fn up_to_date(&self) {
        each_family(&self.last_synced, set_to_now);
    }

    fn add_without_local(&self, counts: WithoutLocal, sign: i64) {
        for (family, counts) in Family::ALL.into_iter().zip(counts) {
            for (policy, count) in POLICIES.into_iter().zip(counts) {
                let labels = [("ip_family", family.name()), ("traffic_policy", policy)];
                self.no_local_endpoints.get_or_create(&labels).inc_by(sign * count);
            }
        }
    }
}

/// A port with no endpoint anywhere does not count: it refuses rather than drops.
fn without_local(resolved: &Resolved) -> WithoutLocal {
    let mut counts = WithoutLocal::default();
    for port in resolved.ports.iter().filter(|port| port.local.is_empty() && !port.cluster.is_empty()) {
        let [internal, external] = &mut counts[Family::of(port.cluster_ip) as usize];
        *internal += i64::from(port.internal_local);
        *external += i64::from(port.external_local);
    }
    counts
}
