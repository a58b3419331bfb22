//! The thread that follows the node's firewall, and says what it asks of the datapath.

use std::{
    io::{Read, Write},
    mem,
    os::{fd::AsFd, unix::net::UnixStream},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use ipnet::IpNet;
use tokio::sync::watch;
use tracing::{debug, warn};

use super::supervisor::Supervisor;
use crate::{
    config::{Config, DetectLocal, Mode},
    datapath::{Maps, Pins},
    firewall::{Changed, Changes, Cluster, Findings, NODE_PORTS, Policies, ServiceTraffic, forward_policy},
    host::{addresses, policies},
    model::printable,
    plan::Writes,
};

/// How often the thread looks at what nothing announces and is cheap to look at.
const TICK: Duration = Duration::from_millis(500);
/// After some work the thread rests this many times as long, which bounds its share of a CPU.
const REST_FACTOR: u32 = 20;
const SHORTEST_REST: Duration = Duration::from_millis(50);
/// Short enough that a new rule takes effect within two seconds.
const LONGEST_REST: Duration = Duration::from_secs(1);

/// What the latest findings were made from.
#[derive(Clone)]
struct Basis {
    policies: Arc<Policies>,
    traffic: Arc<ServiceTraffic>,
}

/// The Service loop's handle on the thread.
pub(super) struct Firewall {
    findings: watch::Receiver<Findings>,
    basis: watch::Receiver<Basis>,
    service_cidrs: watch::Sender<Vec<IpNet>>,
    /// A byte that is written here says that Services have changed.
    doorbell: UnixStream,
    has_news: bool,
}

impl Firewall {
    /// Makes a first analysis, with whatever Services the last agent left in the maps.
    pub fn start(config: &Config, supervisor: &Supervisor) -> Result<Self> {
        let (doorbell, bell) = UnixStream::pair().context("cannot create a socket pair")?;
        doorbell.set_nonblocking(true)?;
        bell.set_nonblocking(true)?;
        let pod_cidrs = match &config.detect_local {
            DetectLocal::ClusterCidr(cidrs) => cidrs.clone(),
            _ => Vec::new(),
        };
        let cluster = Cluster { pod_cidrs, ..Cluster::default() };
        let (service_cidrs, cidrs) = watch::channel(Vec::new());
        let (publisher, mut findings) = watch::channel(Findings::default());
        let traffic = Arc::new(ServiceTraffic::new(cluster.clone(), NODE_PORTS));
        let (basis_publisher, basis) = watch::channel(Basis { policies: Arc::default(), traffic });
        let mut worker = Worker {
            changes: Changes::subscribe()?,
            bell,
            service_cidrs: cidrs,
            publisher,
            sync_period: config.sync_period,
            basis: basis_publisher,
            accepted_mark: (config.mode != Mode::Nftables).then_some(config.masquerade_mark),
            accept_failure: None,
            fast_path_for_all: config.fast_path_for_all,
            checked_at: Instant::now(),
            is_traffic_stale: true,
            cluster,
        };
        worker.update(Changed { policies: true, addresses: true });
        findings.mark_unchanged();
        supervisor.spawn("firewall", move || worker.run())?;
        Ok(Self { findings, basis, service_cidrs, doorbell, has_news: false })
    }

    /// Takes in writes that are about to be made. Returns the traffic after them, if they add addresses or ports to it.
    pub fn preview(&mut self, writes: &Writes) -> Option<ServiceTraffic> {
        if writes.frontends.put.is_empty() && writes.backends.put.is_empty() {
            return None;
        }
        let known = self.basis.borrow().traffic.clone();
        // What is known can be large, so it is copied only for news.
        let mut written = known.without_services();
        writes.describe_traffic(&mut written);
        if known.covers(&written) {
            return None;
        }
        self.has_news = true;
        let mut upcoming = ServiceTraffic::clone(&known);
        writes.describe_traffic(&mut upcoming);
        Some(upcoming)
    }

    /// The thread would find these too, but only after a new Service's first connections had got past them.
    pub fn rules_against_bpf_nat(&self, traffic: &ServiceTraffic) -> Vec<String> {
        let policies = self.basis.borrow().policies.clone();
        policies.rules_against_bpf_nat(traffic)
    }

    /// Says that the writes have been made, and what the ServiceCIDRs are.
    ///
    /// The thread then reads all Services, so it is told only of news. It finds what has gone within the sync period.
    pub fn services_changed(&mut self, service_cidrs: &[IpNet]) {
        if *self.service_cidrs.borrow() != service_cidrs {
            self.service_cidrs.send_replace(service_cidrs.to_vec());
            self.has_news = true;
        }
        if mem::take(&mut self.has_news) {
            // A socket that is full has said it already.
            let _ = (&self.doorbell).write(&[0]);
        }
    }

    pub fn current(&self) -> Findings {
        self.findings.borrow().clone()
    }

    /// Waits until the findings change. Cancel-safe.
    pub async fn next(&mut self) -> Findings {
        if self.findings.changed().await.is_err() {
            // The supervisor reports that the thread has stopped.
            std::future::pending::<()>().await;
        }
        self.findings.borrow_and_update().clone()
    }
}

struct Worker {
    changes: Changes,
    bell: UnixStream,
    service_cidrs: watch::Receiver<Vec<IpNet>>,
    publisher: watch::Sender<Findings>,
    sync_period: Duration,
    basis: watch::Sender<Basis>,
    /// The mark to accept under a FORWARD policy of DROP, in the modes in which kube-proxy does.
    accepted_mark: Option<u32>,
    accept_failure: Option<String>,
    fast_path_for_all: bool,
    /// When it last read everything, announced or not.
    checked_at: Instant,
    cluster: Cluster,
    is_traffic_stale: bool,
}

impl Worker {
    fn run(mut self) {
        while !self.publisher.is_closed() {
            self.changes.wait(self.bell.as_fd(), TICK);
            let started = Instant::now();
            let mut changed = self.changes.take();
            while matches!(self.bell.read(&mut [0; 512]), Ok(1..)) {
                self.is_traffic_stale = true;
            }
            if self.checked_at.elapsed() + TICK >= self.sync_period {
                self.checked_at = Instant::now();
                changed.policies = true;
                self.is_traffic_stale = true;
            }
            changed.policies |= self.basis.borrow().policies.is_incomplete();
            self.update(changed);
            thread::sleep((started.elapsed() * REST_FACTOR).clamp(SHORTEST_REST, LONGEST_REST));
        }
    }

    fn update(&mut self, changed: Changed) {
        let mut basis = self.basis.borrow().clone();
        let mut is_outdated = changed.policies;
        if changed.policies {
            basis.policies = Arc::new(Policies::read());
            self.accept_service_traffic(&basis.policies);
        }
        if changed.addresses || changed.policies {
            match addresses::held() {
                Ok(addresses) => {
                    self.is_traffic_stale |= replace(&mut self.cluster.node_addresses, addresses)
                }
                Err(error) => debug!("cannot read the node's addresses: {error}"),
            }
        }
        if self.is_traffic_stale && !basis.policies.is_empty() {
            match self.read_traffic() {
                Ok(traffic) => {
                    self.is_traffic_stale = false;
                    is_outdated |= replace(&mut basis.traffic, Arc::new(traffic));
                }
                Err(error) => debug!("cannot read the Services: {error:#}"),
            }
        }
        let findings = if is_outdated {
            basis.policies.analyse(&basis.traffic, self.fast_path_for_all)
        } else {
            let mut findings = self.publisher.borrow().clone();
            findings.fast_path.locate_hosts(policies::device_of_neighbour);
            findings
        };
        self.publisher.send_if_modified(|published| replace(published, findings));
        self.basis.send_replace(basis);
    }

    fn accept_service_traffic(&mut self, policies: &Policies) {
        let failure = forward_policy::sync(policies, self.accepted_mark).err();
        if replace(&mut self.accept_failure, failure.map(|error| printable(&format!("{error:#}"))))
            && let Some(failure) = &self.accept_failure
        {
            warn!("{failure}");
        }
    }

    fn read_traffic(&self) -> Result<ServiceTraffic> {
        let cluster = Cluster { service_cidrs: self.service_cidrs.borrow().clone(), ..self.cluster.clone() };
        let mut traffic = ServiceTraffic::new(cluster, NODE_PORTS);
        // They are opened each time, since a map that grows is replaced.
        let pins = Pins::default();
        if pins.map(lb_common::maps::BACKENDS).exists() {
            Maps::open(&pins)?.describe_traffic(&mut traffic)?;
        }
        Ok(traffic)
    }
}

/// Stores `value`, and says whether that was a change.
fn replace<T: PartialEq>(place: &mut T, value: T) -> bool {
    let differs = *place != value;
    *place = value;
    differs
}
