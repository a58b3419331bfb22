//! The node's side of the datapath: its devices' records and programs, its sysctls, and the settings.

use std::{
    collections::{BTreeMap, HashMap},
    io,
    net::IpAddr,
};

use anyhow::{Context, Result};
use lb_common::{Addr, Device, DeviceFlags, Settings, SettingsFlags};
use tracing::{info, warn};

use super::settings;
use crate::{
    config::{Config, DetectLocal},
    datapath::{Datapath, Maps, Pins},
    firewall::FastPathLimits,
    hooks::{Attached, Hooks, Report},
    host::{self, Host, Inventory, Link, sysctl},
    model::Family,
};

/// Says whether an address is a Service's, which may leave the node at any time.
pub(super) type Borrowed<'a> = &'a dyn Fn(IpAddr) -> bool;

pub(super) struct Devices<'a> {
    config: &'a Config,
    pub host: Host,
    pub hooks: Hooks,
    /// As of the last [`sync`](Self::sync).
    pub inventory: Inventory,
    pub report: Report,
    /// What the next [`write_settings`](Self::write_settings) writes, but for the flags.
    pub settings: Settings,
    pub new_flow_table: bool,
    /// The Node's own addresses, once they are known.
    pub node_addresses: Vec<IpAddr>,
    /// Pods' devices that have gone, for the sweeper.
    pub gone_pods: Vec<u32>,
    /// What the `devices` map holds, once it has been read.
    records: Option<BTreeMap<u32, Device>>,
    fast_path_limits: FastPathLimits,
    sysctls: sysctl::Applied,
    own_device_fault: Option<String>,
}

impl<'a> Devices<'a> {
    /// Starts from the settings that the last agent left.
    pub fn new(config: &'a Config, pins: &Pins) -> Result<Self> {
        let mut settings = Maps::last_settings(pins)?.unwrap_or_default();
        settings::configure(&mut settings, config);
        let mut devices = Self {
            config,
            host: Host::subscribe()?,
            hooks: Hooks::new(&pins.links()),
            inventory: Inventory::default(),
            report: Report::default(),
            settings,
            new_flow_table: settings.flags.has(SettingsFlags::NEW_FLOW_TABLE),
            node_addresses: Vec::new(),
            gone_pods: Vec::new(),
            records: None,
            fast_path_limits: FastPathLimits::default(),
            sysctls: sysctl::Applied { fast_path: Ok(()), warnings: Vec::new() },
            own_device_fault: None,
        };
        devices.host.sync_own_device()?;
        devices.inventory = devices.host.read_inventory()?;
        devices.resync()?;
        Ok(devices)
    }

    /// Puts the sysctls right, and has the next sync check what the kernel does not announce.
    pub fn resync(&mut self) -> Result<()> {
        self.hooks.verify();
        let applied = sysctl::apply(&settings::sysctls(self.config));
        let known = self.warnings();
        self.sysctls = applied;
        for new in self.warnings().iter().filter(|warning| !known.contains(warning)) {
            warn!("{new}");
        }
        let timeouts = sysctl::conntrack_timeouts();
        if let Some(timeouts) = &timeouts {
            settings::follow_conntrack(&mut self.settings, self.config, timeouts);
        }
        settings::limit_grace(&mut self.settings, timeouts.as_ref());
        self.settings.snat_ports = settings::snat_ports(&self.config.snat_ports, &host::local_port_range()?);
        Ok(())
    }

    /// Has the next sync turn the fast path off where the firewall needs each packet, and on elsewhere.
    pub fn limit_fast_path(&mut self, limits: FastPathLimits) {
        let before: Vec<_> = self.fast_path_limits.causes().collect();
        for cause in limits.causes().filter(|cause| !before.contains(cause)) {
            info!("the fast path is disabled on the affected devices, because {cause}");
        }
        if !before.is_empty() && limits.causes().next().is_none() {
            info!("the fast path is no longer disabled by any firewall rule or IPsec policy");
        }
        self.fast_path_limits = limits;
    }

    /// Gives every device its record, and then its programs.
    pub fn sync(&mut self, datapath: &mut Datapath, borrowed: Borrowed<'_>) -> Result<()> {
        let own = self.host.sync_own_device();
        if let Ok(index) = own {
            self.settings.own_ifindex = index;
        }
        let opened = self.host.sync_loopback();
        self.own_device_fault = own.and(opened).err().map(|error| format!("{error:#}"));
        self.inventory = self.host.read_inventory()?;
        self.settings
            .set_encapsulating_ifindexes(self.inventory.encapsulating.map(Option::unwrap_or_default));
        self.write_settings(&datapath.maps)?;
        self.write_records(&datapath.maps, borrowed, false).context("cannot write the BPF map `devices`")?;
        self.report = self.hooks.reconcile(&mut datapath.ebpf, &self.inventory, &self.config.xdp_interfaces);
        self.write_records(&datapath.maps, borrowed, true).context("cannot write the BPF map `devices`")
    }

    pub fn write_settings(&mut self, maps: &Maps) -> Result<()> {
        self.settings.flags =
            settings::flags(self.config, self.sysctls.fast_path.is_ok(), self.new_flow_table)
                | SettingsFlags::IPSEC.when(self.fast_path_limits.has_ipsec());
        if maps.settings.get()? != self.settings {
            maps.settings.set(&self.settings).context("cannot write the BPF map `settings`")?;
        }
        Ok(())
    }

    /// What keeps a device of the node itself from being served.
    pub fn faults(&self) -> impl Iterator<Item = String> {
        self.report.faults.iter().chain(&self.own_device_fault).cloned()
    }

    /// The sysctls that could not be set.
    pub fn warnings(&self) -> Vec<String> {
        let fast_path = self.sysctls.fast_path.as_ref().err();
        let fast_path = fast_path.map(|reason| format!("the fast path is disabled: {reason}"));
        self.sysctls.warnings.iter().cloned().chain(fast_path).collect()
    }

    /// Until the hooks have `reported`, only devices that have no record get one.
    fn write_records(&mut self, maps: &Maps, borrowed: Borrowed<'_>, reported: bool) -> io::Result<()> {
        let records = match &mut self.records {
            Some(records) => records,
            unread => unread.insert(maps.devices.dump()?),
        };
        let holders = self.inventory.addresses.iter().map(|address| (address.ip, address.ifindex)).collect();
        let builder = RecordBuilder {
            config: self.config,
            inventory: &self.inventory,
            node_addresses: &self.node_addresses,
            fast_path_limits: &self.fast_path_limits,
            holders,
            borrowed,
        };
        let gone = records.extract_if(.., |index, _| !self.inventory.links.contains_key(index));
        for (index, record) in gone.collect::<Vec<_>>() {
            maps.devices.delete(&index)?;
            if record.flags.has(DeviceFlags::POD) {
                self.gone_pods.push(index);
            }
        }
        for link in self.inventory.links.values() {
            if reported || !records.contains_key(&link.index) {
                let record = builder.describe(link, self.report.devices.get(&link.index));
                if records.get(&link.index) != Some(&record) {
                    maps.devices.put(&link.index, &record)?;
                    records.insert(link.index, record);
                }
            }
        }
        Ok(())
    }
}

struct RecordBuilder<'a> {
    config: &'a Config,
    inventory: &'a Inventory,
    node_addresses: &'a [IpAddr],
    fast_path_limits: &'a FastPathLimits,
    holders: HashMap<IpAddr, u32>,
    borrowed: Borrowed<'a>,
}

impl RecordBuilder<'_> {
    fn describe(&self, link: &Link, attached: Option<&Attached>) -> Device {
        let bond = link.member_of.filter(|_| !link.standby);
        let routed =
            link.bridge.or(bond).and_then(|master| self.inventory.links.get(&master)).unwrap_or(link);
        let detected = match &self.config.detect_local {
            DetectLocal::BridgeInterface(name) => routed.name == *name,
            DetectLocal::InterfaceNamePrefix(prefix) => routed.name.starts_with(prefix),
            DetectLocal::ClusterCidr(_) | DetectLocal::NodeCidr => false,
        };
        let is_limited = self.fast_path_limits.is_off_for(link, self.inventory).is_some();
        // A bridge tells such a port the far end for each frame, and no route does.
        let is_steered_by_bridge = link.external && link.bridge.is_some();
        let plain = !link.shaped && link.tag.is_none() && !link.ipsec && !is_steered_by_bridge && !is_limited;
        let is_its_pod = |port: &Link| port.pod && port.bridge == Some(link.index);
        Device {
            sources: Family::ALL.map(|family| self.source(link, family).map(Addr::from).unwrap_or_default()),
            routed_ifindex: routed.index,
            mtu: link.mtu,
            mac: bytemuck::cast(routed.mac),
            flags: DeviceFlags::BARE.when(!link.ethernet)
                | DeviceFlags::BRIDGE_PORT.when(link.bridge.is_some())
                | DeviceFlags::TUNNEL.when(link.tunnel)
                | DeviceFlags::EXTERNAL.when(link.external)
                | DeviceFlags::ACTIVE_MEMBER.when(bond.is_some())
                | DeviceFlags::POD.when(link.pod)
                | DeviceFlags::POD_BRIDGE.when(!link.pod && self.inventory.links.values().any(is_its_pod))
                | DeviceFlags::DETECTED.when(detected)
                | DeviceFlags::FAST.when(plain && attached.is_some_and(|it| !it.foreign))
                | DeviceFlags::XDP.when(attached.is_some_and(|it| it.xdp_target)),
            tag: link.tag.unwrap_or_default().into(),
            reserved: 0,
        }
    }

    /// The address for SNAT. Of those of the best device, it is the Node's own, or else no Service's.
    fn source(&self, link: &Link, family: Family) -> Option<IpAddr> {
        let mut sources = link.sources.iter().copied().filter(|&ip| Family::of(ip) == family).peekable();
        let best = *sources.peek()?;
        let beside_best = |ip: &IpAddr| self.holders.get(ip) == self.holders.get(&best);
        sources
            .filter(beside_best)
            .min_by_key(|&ip| (!self.node_addresses.contains(&ip), (self.borrowed)(ip)))
    }
}
