//! The Service loop's state, and how it brings the maps of Services into line with the cluster.
//!
//! Nothing here may take the kernel's rtnl lock or wait for an RCU grace period. That rules out netlink's
//! routing family, sysctls and attaching programs, which are the [network thread](super::network)'s work.

use std::{
    mem,
    net::IpAddr,
    sync::Arc,
    time::{Instant, SystemTime},
};

use anyhow::{Context, Result};
use lb_common::{AddressFlags, Handover, ManifestStatus, Status};
use tracing::{debug, info, warn};

use super::{
    alarms::Alarms,
    catalog::Catalog,
    checks::Checks,
    conntrack,
    failures::Failures,
    faults::{FaultLog, Faults},
    firewall::Firewall,
    flow_table,
    locations::Locations,
    metrics::Metrics,
    nat::{Change, NatState, Written},
    network::{Event, Loaded, Network, ServiceAddresses},
    served::Shared,
    service_health::healthy_backends,
    statuses::Statuses,
    supervisor::Supervisor,
    sweeper::{Notice, Sweeper},
};
use crate::{
    config::{Config, Phase},
    datapath::{self, Maps},
    firewall::Findings,
    http::HttpServers,
    model::{Node, Problem, Update},
    plan::{Cost, Entries, Plan, Writes},
    source::{Assessment, Source},
};

pub(super) const VERSION: &str = env!("CARGO_PKG_VERSION");

pub(super) struct Agent<'a> {
    config: &'a Config,
    pub source: Source,
    pub network: Network,
    pub firewall: Firewall,
    pub checks: Checks,
    pub http: HttpServers,
    maps: Maps,
    plan: Plan,
    locations: Locations,
    statuses: Statuses,
    catalog: Catalog,
    failures: Failures,
    nat: NatState,
    shared: Shared,
    sweeper: Sweeper,
    alarms: Alarms,
    node: Node,
    /// The addresses that the node's devices hold.
    local_addresses: Vec<IpAddr>,
    status: Status,
    /// The update that is being carried out, and since when.
    underway: Option<(Update, Instant)>,
    /// What the source has found wrong with the Services in it.
    problems: Vec<Problem>,
    /// Writes that have failed so far, or that await larger maps.
    unwritten: Option<Writes>,
    write_error: Option<String>,
    /// Whether the network thread is copying the maps, so that a write would be lost.
    enlarging: bool,
    /// Whether the network thread has yet to be told of a change to the Services' addresses.
    service_addresses_changed: bool,
    /// The generation of the desired state that ends the present sync, once the network thread reaches it.
    awaited_generation: Option<u64>,
    /// The generation that it has reached.
    reconciled_generation: u64,
    /// The generation that came of the first update.
    first_generation: Option<u64>,
    network_faults: Faults,
    fault_log: FaultLog,
}

impl<'a> Agent<'a> {
    /// Takes over the datapath with the Services that it has, while the source makes its first list.
    pub async fn start(config: &'a Config, handover: Handover, supervisor: &Supervisor) -> Result<Self> {
        let source = Source::start(config).await?;
        let http = HttpServers::listen(config)?;
        http.set_network_ready(false);
        let firewall = Firewall::start(config, supervisor)?;
        let findings = firewall.current();
        let (network, started) = Network::start(config, findings.fast_path, supervisor).await?;
        let limits = Cost::limits(config.max_frontends, config.max_backends);
        let mut plan = Plan::new(config.scheduler, limits, started.found);
        if !config.external_ips {
            plan.remove_external_ips();
        }
        if config.manifests.is_some() {
            plan.serve_held_cluster_ips();
        }
        info!(
            "attached to {} devices; found {} Services in the existing maps",
            started.devices,
            plan.services()
        );

        let Loaded { maps, control } = started.loaded;
        let last_status = maps.status.get()?;
        if last_status.synced == 0
            && let Err(error) = conntrack::record_connections(&maps)
        {
            warn!(
                "a new flow may take the source port of an idle connection that is already open: {error:#}"
            );
        }
        conntrack::start(&maps, supervisor)?;
        let shared = Shared::new(maps.clone(), control);
        flow_table::start(&maps, &shared, supervisor)?;
        let failures = Failures::new(&maps)?;
        http.register(Box::new(Metrics(shared.clone(), failures.clone())));
        let served = shared.clone();
        http.serve_service_health(Box::new(move |service| healthy_backends(&served.maps(), service)));
        let statuses = Statuses::new(&maps)?;
        for (service, target, failure) in statuses.failures(&maps)? {
            source.set_failure(service, target, Some(failure));
        }
        let mut agent = Self {
            checks: Checks::start()?,
            sweeper: Sweeper::start(shared.clone(), config.per_service_metrics, supervisor)?,
            nat: NatState::new(config, handover, &maps)?,
            locations: Locations::new(maps.locations.clone().context("the BPF map `locations` is missing")?)?,
            catalog: Catalog::new(&maps)?,
            failures,
            alarms: Alarms::new(maps.totals()?),
            status: first_status(config, handover, &last_status),
            node: Node::default(),
            local_addresses: started.addresses,
            underway: None,
            problems: Vec::new(),
            unwritten: None,
            write_error: None,
            enlarging: false,
            service_addresses_changed: true,
            awaited_generation: None,
            reconciled_generation: 0,
            first_generation: None,
            network_faults: Faults::default(),
            fault_log: FaultLog::default(),
            config,
            source,
            network,
            firewall,
            http,
            maps,
            plan,
            statuses,
            shared,
        };
        agent.nat.set_rules(&findings.netfilter_nat);
        agent.plan_local_addresses();
        agent.sync();
        agent.publish_state();
        Ok(agent)
    }

    /// Whether the last update has been carried out.
    pub fn is_ready(&self) -> bool {
        self.unwritten.is_none() && self.underway.is_none()
    }

    pub fn on_update(&mut self, mut update: Update) {
        let since = Instant::now();
        self.http.queued(&update);
        if self.node != update.node {
            self.node.clone_from(&update.node);
            self.plan_local_addresses();
        }
        for (name, placement) in self.source.take_placements() {
            self.plan.set_forwarding(&name, placement.forwarding);
            self.locations.update(name, &placement);
        }
        let Assessment { rosters, descriptions, problems } = self.source.take_assessment();
        self.catalog.update(descriptions);
        for (name, roster) in &rosters {
            self.plan.set_slow_start(name, roster.balancing.slow_start.is_some());
            self.checks.update(name, roster);
        }
        self.statuses.update(&rosters, datapath::now());
        self.problems = problems;
        self.plan.admit(&mut update);
        self.underway = Some((update, since));
        self.sync();
    }

    pub fn on_network_event(&mut self, event: Event) {
        match event {
            Event::Addresses(addresses) => {
                if self.local_addresses != addresses {
                    self.local_addresses = addresses;
                    self.plan_local_addresses();
                    self.sync();
                }
            }
            Event::PodsGone(devices) => self.sweeper.tell(Notice::PodsGone(devices)),
            Event::Reconciled { generation, faults } => {
                self.reconciled_generation = generation;
                self.network_faults = faults;
            }
            // Like kube-proxy's periodic sync, it shows in the metrics.
            Event::Checked(took) => {
                if self.is_in_sync() {
                    self.http.checked(took);
                    self.http.up_to_date();
                }
            }
            Event::Enlarged(Ok(loaded)) => {
                self.enlarging = false;
                self.maps = loaded.maps.clone();
                self.shared.replace_datapath(loaded.maps, loaded.control);
                self.sync();
            }
            // The next tick tries again.
            Event::Enlarged(Err(error)) => {
                self.enlarging = false;
                self.write_error = Some(format!("cannot enlarge the maps: {error:#}"));
            }
        }
    }

    pub fn on_findings(&mut self, findings: Findings) {
        self.network.update(|desired| desired.fast_path = findings.fast_path);
        self.nat.set_rules(&findings.netfilter_nat);
        self.sync();
    }

    pub fn on_tick(&mut self) {
        if let Ok(totals) = self.maps.totals() {
            self.alarms.check(totals);
        }
        if self.is_ready() {
            self.plan.collect_garbage();
            let unused_at = self.shared.lock().netfilter_unused_at;
            self.nat.finish_draining(&self.maps, unused_at);
            self.close_removed_backends();
            self.failures.tidy(&self.maps);
        }
        self.sync();
    }

    fn close_removed_backends(&mut self) {
        // Until the first update, a backend that the last agent saw go may have come back.
        // While the node drains, none has really gone.
        if !self.plan.is_complete() || self.config.phase == Phase::Draining {
            return;
        }
        let due = self.statuses.take_due(datapath::now());
        if !due.is_empty() {
            self.sweeper.tell(Notice::Close(due));
        }
    }

    pub fn on_hangup(&self) {
        if self.config.manifests.is_some() {
            info!("received SIGHUP: reloading the manifests");
            self.source.reload();
        } else {
            info!("received SIGHUP, but there are no manifests to reload");
        }
    }

    pub fn has_nftables_tables(&self) -> bool {
        self.nat.has_tables()
    }

    pub fn check_nftables_tables(&mut self) {
        if self.nat.check_tables() {
            self.sync();
        }
    }

    /// Tells the log, the health check, the metrics and `lbctl` how things stand.
    pub fn publish_state(&mut self) {
        let mut faults = self.network_faults.clone();
        faults.critical.extend(self.write_error.clone());
        self.nat.add_faults(&mut faults);
        let warnings = [self.locations.warning(), self.statuses.warning(), self.checks.warning()];
        faults.warnings.extend(warnings.into_iter().flatten());
        let rejections = self.source.rejections();
        faults.warnings.extend(rejections.first().map(|error| format!("a manifest is rejected: {error}")));
        if self.source.has_lost_pods() {
            faults.warnings.push("cannot watch Pods: their weights may be stale or missing".into());
        }
        if self.source.is_cut_off() {
            faults.warnings.push("cannot watch the API server: Services may be stale".into());
        }
        self.fault_log.publish(faults, &self.http);
        if let Err(error) = self.write_status(&rejections) {
            debug!("cannot write the status: {error}");
        }

        let reconciled = self.reconciled_generation;
        let is_reached = |generation: Option<u64>| generation.is_some_and(|it| it <= reconciled);
        if is_reached(self.awaited_generation) && self.is_in_sync() {
            self.awaited_generation = None;
            self.http.up_to_date();
        }
        self.http.set_network_ready(is_reached(self.first_generation));
    }

    fn is_in_sync(&self) -> bool {
        self.plan.is_complete() && self.unwritten.is_none() && !self.source.is_cut_off()
    }

    fn plan_local_addresses(&mut self) {
        let has_node_ports = |ip| self.config.node_port_addresses.allows(ip, &self.node);
        let flags = |ip| AddressFlags::LOCAL | AddressFlags::NODE_PORTS.when(has_node_ports(ip));
        let addresses = self.local_addresses.iter().copied();
        self.plan.set_node_addresses(addresses.clone().map(|ip| (ip.into(), flags(ip))).collect());
        let listening: Vec<_> = addresses.filter(|&ip| has_node_ports(ip)).collect();
        self.http.set_node_port_addresses(&listening);
    }

    /// Writes what the plan has pending, and ends the update that waited for it.
    fn sync(&mut self) {
        if self.enlarging {
            return;
        }
        match self.write_pending() {
            // An earlier error stands until the writes have been made.
            Ok(()) if self.enlarging => {}
            Ok(()) => self.write_error = None,
            Err(error) => self.write_error = Some(format!("{error:#}")),
        }
        if self.unwritten.is_some() {
            self.network.update(|desired| desired.serves_every_service = false);
        } else if let Some((update, since)) = self.underway.take() {
            self.finish(&update, since);
        }
        self.catalog.write();
    }

    fn write_pending(&mut self) -> Result<()> {
        // They go first, or an edge flow could take a new pod on this node for a remote one.
        let located = if self.plan.is_complete() { self.locations.write() } else { Ok(()) };
        // So do these, or a new backend would get its whole share for a moment.
        let described = self
            .statuses
            .add_earlier_backends(&self.maps, datapath::now())
            .and_then(|()| self.statuses.write());
        let was_behind = self.unwritten.is_some();
        if let Some(earlier) = self.unwritten.take() {
            self.write(earlier)?;
        }
        if self.unwritten.is_none() {
            let writes = self.plan.take_writes();
            self.write(writes)?;
        }
        let has_news = was_behind || self.underway.is_some() || self.service_addresses_changed;
        if has_news && self.unwritten.is_none() && self.plan.is_complete() {
            self.update_network();
        }
        located.context("cannot write the BPF map `locations`")?;
        described.context("cannot write the BPF map `statuses`")
    }

    /// Makes `writes`, or else keeps them as unwritten.
    fn write(&mut self, mut writes: Writes) -> Result<()> {
        if let Some(traffic) = self.firewall.preview(&writes)
            && self.nat.is_open_to_rules()
        {
            self.nat.anticipate(&self.firewall.rules_against_bpf_nat(&traffic));
        }
        let prepared = match has_room(&self.maps, writes.peak) {
            true => self.nat.prepare(&self.maps, &writes),
            false => Ok(Written::NeedsRoom(0)),
        };
        let tables = match prepared {
            Ok(Written::Done(change)) => change,
            Ok(Written::NeedsRoom(backends)) => {
                self.network.enlarge_maps(writes.peak.with_backends(backends));
                self.enlarging = true;
                self.unwritten = Some(writes);
                return Ok(());
            }
            Err(error) => {
                self.unwritten = Some(writes);
                return Err(error);
            }
        };
        let written = self.shared.lock().write(&mut writes);
        match written {
            Ok(left) if left.is_empty() => {}
            Ok(left) => self.sweeper.tell(Notice::Left(left)),
            Err(error) => {
                writes.strands_flows = true;
                self.unwritten = Some(writes);
                return Err(error).context("cannot write the Services");
            }
        }
        self.failures.is_untidy |= !writes.names.delete.is_empty();
        if writes.strands_flows {
            self.sweeper.tell(Notice::Anything);
        }
        if tables == Change::Built || tables == Change::Updated && writes.changes_udp_frontends() {
            self.sweeper.tell(Notice::TablesChanged { removed: writes.frontends.delete.clone() });
        }
        self.service_addresses_changed |= writes.changes_routes();
        Ok(())
    }

    /// Tells the network thread what the maps now hold.
    fn update_network(&mut self) {
        let mut addresses = None;
        if self.service_addresses_changed {
            addresses = Some(Arc::new(ServiceAddresses::of_plan(&self.plan)));
            self.service_addresses_changed = false;
        }
        let generation = self.network.update(|desired| {
            desired.serves_every_service = self.plan.refused() == 0;
            if addresses.is_some() {
                desired.service_addresses = addresses;
            }
            if let Some((update, _)) = &self.underway {
                desired.node.clone_from(&update.node);
                desired.service_cidrs.clone_from(&update.service_cidrs);
            }
        });
        self.awaited_generation = Some(generation);
        if self.first_generation.is_none() {
            self.first_generation = Some(generation);
            info!("serving {} Services", self.plan.services());
            // Backends may have left while no agent was running.
            self.sweeper.tell(Notice::Anything);
        }
    }

    fn finish(&mut self, update: &Update, since: Instant) {
        let took = since.elapsed();
        debug!("synced {} Services in {took:?}", update.services.len());
        self.firewall.services_changed(&update.service_cidrs);
        let problems =
            [mem::take(&mut self.problems), self.plan.take_problems(), self.http.synced(update, took)];
        self.source.report_update(update, problems.concat(), |problem| self.plan.has_solved(problem));
    }

    fn write_status(&mut self, rejections: &[String]) -> Result<()> {
        let manifests =
            ManifestStatus::new(rejections.len() as u32, rejections.first().map_or("", String::as_str));
        self.maps.manifests.iter().try_for_each(|map| map.set(&manifests))?;
        self.status.faults = self.fault_log.count() as u32;
        if self.is_in_sync() {
            let used = self.plan.used();
            self.status.services = self.plan.services() as u32;
            self.status.refused = self.plan.refused() as u32;
            self.status.frontends = used.frontends as u32;
            self.status.backends = used.backends as u32;
            self.status.synced = unix_time();
        }
        Ok(self.maps.status.set(&self.status)?)
    }
}

/// Whether each map of Services can hold what is `needed`.
fn has_room(maps: &Maps, needed: Entries) -> bool {
    let capacity = |name| maps.named(name).map_or(0, |map| map.shape().capacity);
    Entries::MAPS.into_iter().zip(needed.0).all(|(name, needed)| needed <= capacity(name))
}

fn first_status(config: &Config, handover: Handover, last: &Status) -> Status {
    let mut status = Status {
        started: unix_time(),
        sync_period: config.sync_period.as_secs_f64().ceil() as u32,
        max_flows: config.max_flows,
        max_frontends: config.max_frontends,
        max_backends: config.max_backends,
        ..*last
    };
    status.set_version(VERSION);
    status.set_handover(handover);
    status
}

fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}
