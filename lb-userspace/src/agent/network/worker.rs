//! The network thread's loop, and its tasks.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use tokio::sync::{mpsc, watch};

use super::messages::{DesiredState, Event, Loaded, ServiceAddresses};
use crate::{
    agent::{
        devices::Devices,
        faults::Faults,
        reload::Loader,
        settings,
        timer::{TICK, every},
    },
    config::Config,
    datapath::{Datapath, Pins, Sizes},
    host::{Destinations, sysctl},
    kube_proxy,
    model::{Family, Node},
    plan::{Entries, Found},
};

/// The `-v` level from which the programs log.
const DATAPATH_LOG: u32 = 5;
/// How often to look for others' TCX programs. The fast path may go around a new one for a second longer.
const TCX_POLL: Duration = Duration::from_millis(500);

/// A piece of work. Those that are due are done in this order, and one that fails is due again each tick.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Task {
    Sysctls,
    Settings,
    Devices,
    Routes,
    Ipvs,
}

/// The thread's ends of the channels to the Service loop.
pub(super) struct Channels {
    pub desired: watch::Receiver<DesiredState>,
    pub enlargements: mpsc::UnboundedReceiver<Entries>,
    pub events: mpsc::UnboundedSender<Event>,
}

pub(super) struct Worker<'a> {
    config: &'a Config,
    channels: Channels,
    loader: Loader,
    datapath: Datapath,
    devices: Devices<'a>,
    desired: DesiredState,
    /// Those of the desired state, or until it has any those that were found in the maps.
    service_addresses: Arc<ServiceAddresses>,
    due: BTreeSet<Task>,
    failed: BTreeMap<Task, String>,
    /// Sysctls that break Services, each after its family.
    sysctl_faults: Vec<(Family, String)>,
    leaving_ipvs: bool,
}

impl<'a> Worker<'a> {
    /// Loads and attaches the programs, and says what the maps of Services hold.
    pub fn start(config: &'a Config, channels: Channels) -> Result<(Self, Found)> {
        let sizes = Sizes::new(config.max_flows, config.max_frontends);
        let loader = Loader { pins: Pins::default(), sizes, debug: config.verbosity >= DATAPATH_LOG };
        let desired = channels.desired.borrow().clone();
        let mut devices = Devices::new(config, &loader.pins)?;
        devices.limit_fast_path(desired.fast_path.clone());
        let datapath = loader.load(&devices)?;
        let found = datapath.maps.survey().context("cannot read the maps")?;
        let service_addresses = Arc::new(ServiceAddresses::of_frontends(&found.frontends));
        let datapath = loader.attach(datapath, &mut devices, &|ip| service_addresses.contains(ip))?;
        let worker = Self {
            config,
            channels,
            loader,
            datapath,
            devices,
            desired,
            service_addresses,
            due: BTreeSet::from([Task::Devices]),
            failed: BTreeMap::new(),
            sysctl_faults: Vec::new(),
            leaving_ipvs: config.activation.is_none(),
        };
        Ok((worker, found))
    }

    pub fn loaded(&self) -> Loaded {
        Loaded { maps: self.datapath.maps.clone(), control: self.datapath.control.clone() }
    }

    /// The addresses that are really the node's.
    pub fn addresses(&self) -> Vec<IpAddr> {
        let usable = self.devices.inventory.addresses.iter().filter(|address| address.usable);
        usable.map(|address| address.ip).collect()
    }

    pub fn attached_devices(&self) -> usize {
        self.devices.report.devices.len()
    }

    /// Works until the Service loop has gone.
    pub async fn run(mut self) {
        let mut ticks = every(TICK);
        let mut checks = every(self.config.sync_period);
        let mut polls = every(TCX_POLL);
        self.work();
        loop {
            tokio::select! {
                changed = self.channels.desired.changed() => match changed {
                    Ok(()) => self.take_desired_state(),
                    Err(_) => return,
                },
                Some(needed) = self.channels.enlargements.recv() => self.enlarge_maps(needed),
                () = self.devices.host.changed() => {
                    self.due.insert(Task::Devices);
                }
                _ = ticks.tick() => self.tick(),
                _ = checks.tick() => self.check(),
                _ = polls.tick() => {
                    if !self.devices.hooks.poll() {
                        continue;
                    }
                    self.due.insert(Task::Devices);
                }
            }
            self.work();
        }
    }

    fn send(&self, event: Event) {
        // Nobody listens once the agent is stopping.
        let _ = self.channels.events.send(event);
    }

    fn take_desired_state(&mut self) {
        let new = self.channels.desired.borrow_and_update().clone();
        let old = mem::replace(&mut self.desired, new.clone());
        // A generation is reconciled only with the network as it was by then.
        if self.devices.host.take_changes() {
            self.due.insert(Task::Devices);
        }
        if old.fast_path != new.fast_path {
            self.devices.limit_fast_path(new.fast_path);
            self.due.insert(Task::Devices);
        }
        let Some(addresses) = new.service_addresses else { return };

        let is_first = old.service_addresses.is_none();
        if is_first || old.node != new.node || old.service_cidrs != new.service_cidrs {
            self.devices.node_addresses.clone_from(&new.node.addresses);
            settings::follow(&mut self.devices.settings, self.config, &new.node, &new.service_cidrs);
            self.due.extend([Task::Settings, Task::Devices]);
        }
        if !Arc::ptr_eq(&self.service_addresses, &addresses) {
            // SNAT avoids an address of the node that is also a Service's.
            let changes_meaning = |ip| self.service_addresses.contains(ip) != addresses.contains(ip);
            if self.addresses().into_iter().any(changes_meaning) {
                self.due.insert(Task::Devices);
            }
            self.service_addresses = addresses;
            self.due.insert(Task::Routes);
        }
    }

    fn tick(&mut self) {
        self.datapath.flush_log();
        self.due.extend(self.failed.keys());
        self.due.insert(Task::Settings);
        if self.devices.host.gateways_have_changed() {
            self.due.insert(Task::Routes);
        }
        if self.leaving_ipvs {
            self.due.insert(Task::Ipvs);
        }
    }

    /// Repairs what the kernel does not announce.
    fn check(&mut self) {
        let since = Instant::now();
        self.due.extend([Task::Sysctls, Task::Devices, Task::Ipvs]);
        self.work();
        self.send(Event::Checked(since.elapsed()));
    }

    fn enlarge_maps(&mut self, needed: Entries) {
        self.loader.sizes.raise_to(needed);
        let outcome = self.reload();
        self.send(Event::Enlarged(outcome.map(|()| Box::new(self.loaded()))));
        // Attaching has read the devices anew, and what it found must be passed on.
        self.due.insert(Task::Devices);
    }

    fn reload(&mut self) -> Result<()> {
        let datapath = self.loader.load(&self.devices)?;
        let borrowed = borrowed(&self.service_addresses, &self.desired.node);
        self.datapath = self.loader.attach(datapath, &mut self.devices, &borrowed)?;
        Ok(())
    }

    /// Does all that is due.
    fn work(&mut self) {
        while let Some(task) = self.due.pop_first() {
            match self.perform(task) {
                Ok(()) => self.failed.remove(&task),
                Err(error) => self.failed.insert(task, format!("{error:#}")),
            };
        }
        self.send(Event::Reconciled { generation: self.desired.generation, faults: self.faults() });
    }

    fn perform(&mut self, task: Task) -> Result<()> {
        match task {
            Task::Sysctls => self.devices.resync(),
            Task::Settings => self.devices.write_settings(&self.datapath.maps),
            Task::Devices => self.sync_devices(),
            // Until every Service is known, nothing is known to be unwanted.
            Task::Routes | Task::Ipvs if self.desired.service_addresses.is_none() => Ok(()),
            Task::Routes => self.route(),
            Task::Ipvs => self.leave_ipvs(),
        }
    }

    fn sync_devices(&mut self) -> Result<()> {
        self.due.insert(Task::Routes);
        let borrowed = borrowed(&self.service_addresses, &self.desired.node);
        let outcome = self.devices.sync(&mut self.datapath, &borrowed);
        self.send(Event::Addresses(self.addresses()));
        let gone_pods = mem::take(&mut self.devices.gone_pods);
        if !gone_pods.is_empty() {
            self.send(Event::PodsGone(gone_pods));
        }
        outcome
    }

    fn route(&mut self) -> Result<()> {
        let ServiceAddresses { cluster_ips, external_ports } = &*self.service_addresses;
        // Every IPv4 address sorts before every IPv6 address.
        let ends = [cluster_ips.first(), cluster_ips.last()].map(|ip| ip.copied().map(Family::of));
        self.sysctl_faults.clear();
        for family in Family::ALL.into_iter().filter(|&family| ends.contains(&Some(family))) {
            self.sysctl_faults.extend(sysctl::faults(family).into_iter().map(|fault| (family, fault)));
        }
        let wanted =
            Destinations { ranges: &self.desired.service_cidrs, cluster_ips, external: external_ports };
        self.devices.host.sync_service_routes(wanted)
    }

    fn leave_ipvs(&mut self) -> Result<()> {
        let serves_every_device =
            self.devices.faults().next().is_none() && self.devices.report.pod_faults.is_empty();
        // With an activation, its own thread does this, and only while kube-proxy is not running.
        if self.config.activation.is_none() && self.desired.serves_every_service && serves_every_device {
            let left = kube_proxy::retire_ipvs(&mut self.devices.host, &self.config.ipvs_exclude_cidrs)?;
            self.leaving_ipvs = left.connections > 0;
        }
        Ok(())
    }

    fn faults(&self) -> Faults {
        let mut faults = Faults {
            critical: self.devices.faults().collect(),
            minor: self.devices.report.pod_faults.clone(),
            warnings: self.devices.warnings(),
        };
        for (task, error) in &self.failed {
            match task {
                // A route that the kernel refuses keeps only the node itself from some addresses.
                Task::Routes => faults.minor.push(error.clone()),
                _ => faults.critical.push(error.clone()),
            }
        }
        for (family, fault) in &self.sysctl_faults {
            if may_have(&self.desired.node, *family) {
                faults.critical.push(fault.clone());
            } else {
                faults.minor.push(fault.clone());
            }
        }
        faults
    }
}

/// A Service may be given the Node's own address, which stays the node's.
fn borrowed<'a>(services: &'a ServiceAddresses, node: &'a Node) -> impl Fn(IpAddr) -> bool + 'a {
    |ip| services.contains(ip) && !node.addresses.contains(&ip)
}

/// Whether the Node has an address of `family`, or does not say.
fn may_have(node: &Node, family: Family) -> bool {
    node.addresses.is_empty() || node.addresses.iter().any(|&ip| Family::of(ip) == family)
}
