//! Checks the settings and flattens them into a `Config`, naming whatever it cannot honour.

use std::fmt::Display;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use hyper::Uri;
use ipnet::IpNet;
use lb_common::Scheduler;

use super::feature_gates::{self, EXTERNAL_IPS, NFTABLES_LOCALHOST, NODE_HINTS};
use super::flags::{FastPath, Own};
use super::go::GoDuration;
use super::mode::Mode;
use super::node_ports::NodePortAddresses;
use super::settings::{HEALTHZ_PORT, METRICS_PORT, Settings, socket_address, words};
use super::types::{Activation, Config, Conntrack, DetectLocal, FlowTimeouts, Phase};
use crate::files::{Document, MAX_REPORTED};
use crate::model::{Family, concentration_notice, parse_cidr, parse_ip, parse_scheduler, printable};

/// A setting's field in the file, and its flag.
#[derive(Clone, Copy)]
struct Name<'a>(&'a str, &'a str);

pub(super) struct Validator<'a> {
    pub settings: &'a Settings,
    /// Where the settings came from, unless from flags.
    pub document: Option<Document<'a>>,
    pub warnings: Vec<String>,
}

impl Validator<'_> {
    pub fn config(mut self, own: Own, masters: Vec<String>) -> Result<Config> {
        let it = self.settings;
        let mode = self.mode()?;
        self.check_timeouts(mode)?;
        let (masquerade_all, masquerade_mark) = self.masquerade(mode)?;
        let node_port_addresses = self.node_port_addresses(mode)?;
        let conntrack = conntrack(it, online_cpus());
        let default_flows = conntrack.max.unwrap_or(0).clamp(262_144, 1_048_576) as u32;
        let size = |flag: Option<u32>, default| flag.filter(|&size| size > 0).unwrap_or(default);
        let kubeconfig = Some(&it.client_connection.kubeconfig).filter(|path| !path.is_empty());
        let masters: Vec<_> = words(masters).iter().map(|url| master(url)).collect::<Result<_>>()?;
        if own.manifests.is_some() && (kubeconfig.is_some() || !masters.is_empty()) {
            self.warnings.push("the kubeconfig and --master are ignored when --manifests is set".into());
        }
        let pod_weights = own.pod_weights.unwrap_or(false);
        if pod_weights && own.manifests.is_some() {
            self.warnings.push(
                "--pod-weights is ignored when --manifests is set: annotate the EndpointSlices instead"
                    .into(),
            );
        }
        if own.fast_path == FastPath::Off && !own.xdp_interfaces.concat().is_empty() {
            self.warnings
                .push("with --fast-path=off, --xdp-interfaces applies only to edge and DSR traffic".into());
        }
        self.warn_of_inert_settings(mode);
        let healthz = Name("healthzBindAddress", "--healthz-bind-address");
        let metrics = Name("metricsBindAddress", "--metrics-bind-address");
        let healthz_address = self.listen_address(healthz, &it.healthz_bind_address, HEALTHZ_PORT)?;
        Ok(Config {
            check_only: false,
            activation: self.activation(&own, healthz_address)?,
            phase: Phase::Active,
            pod_weights: pod_weights && own.manifests.is_none(),
            node_name: self.node_name()?,
            node_ip: self.node_ip()?,
            verbosity: it.logging.verbosity,
            log_json: self.log_json()?,
            manifests: own.manifests,
            kubeconfig: kubeconfig.map(Into::into),
            masters,
            healthz_address,
            metrics_address: self.listen_address(metrics, &it.metrics_bind_address, METRICS_PORT)?,
            bind_hard_fail: it.bind_address_hard_fail,
            mode,
            scheduler: self.scheduler(own.scheduler, mode)?,
            backend_health: own.backend_health,
            fast_path: own.fast_path != FastPath::Off,
            fast_path_for_all: own.fast_path == FastPath::All,
            nat: own.nat,
            xdp_interfaces: xdp_interfaces(own.xdp_interfaces)?,
            masquerade_all,
            masquerade_mark,
            detect_local: self.detect_local()?,
            localhost_node_ports: node_port_addresses.localhost,
            node_port_addresses,
            node_hints: NODE_HINTS.is_enabled(&it.feature_gates),
            external_ips: EXTERNAL_IPS.is_enabled(&it.feature_gates),
            sync_period: self.sync_period(mode)?,
            conntrack,
            flow_timeouts: flow_timeouts(it, &conntrack, mode),
            max_flows: size(own.max_flows, default_flows),
            max_frontends: size(own.max_frontends, 131_072),
            max_backends: size(own.max_backends, 1_048_576),
            snat_ports: snat_ports(own.snat_ports)?,
            per_service_metrics: own.per_service_metrics.unwrap_or(false),
            oom_score_adj: self.within(
                Name("oomScoreAdj", "--oom-score-adj"),
                it.oom_score_adj,
                -1000..=1000,
            )?,
            ipvs_exclude_cidrs: self.ipvs_exclude_cidrs(mode)?,
            file: None,
            file_text: String::new(),
            effective: serde_json::to_value(it)?,
            warnings: self.warnings,
        })
    }

    fn message(&self, Name(field, flag): Name, message: impl Display) -> String {
        match &self.document {
            Some(document) => document.message(field, message),
            None => printable(&format!("{flag}: {message}")),
        }
    }

    fn error(&self, name: Name, message: impl Display) -> Error {
        anyhow!(self.message(name, message))
    }

    fn warn(&mut self, name: Name, message: impl Display) {
        self.warnings.push(self.message(name, message));
    }

    fn within(&self, name: Name, value: Option<i32>, range: RangeInclusive<i32>) -> Result<i32> {
        let message = || self.error(name, format!("must be between {} and {}", range.start(), range.end()));
        value.filter(|value| range.contains(value)).ok_or_else(message)
    }

    fn cidrs<'t>(&self, name: Name, texts: impl Iterator<Item = &'t str>) -> Result<Vec<IpNet>> {
        let invalid = |text| self.error(name, format!("{text:?} is not a CIDR such as 10.244.0.0/16"));
        texts.map(|text| parse_cidr(text).ok_or_else(|| invalid(text))).collect()
    }

    fn mode(&self) -> Result<Mode> {
        match self.settings.mode.as_str() {
            "" | "iptables" => Ok(Mode::Iptables),
            "ipvs" => Ok(Mode::Ipvs),
            "nftables" => Ok(Mode::Nftables),
            other => Err(self
                .error(Name("mode", "--proxy-mode"), format!("{other:?} is not iptables, ipvs or nftables"))),
        }
    }

    fn log_json(&self) -> Result<bool> {
        match self.settings.logging.format.as_str() {
            "text" => Ok(false),
            "json" => Ok(true),
            other => Err(self.error(
                Name("logging.format", "--logging-format"),
                format!("{other:?} is neither text nor json"),
            )),
        }
    }

    fn node_name(&self) -> Result<String> {
        let name = match self.settings.hostname_override.as_str() {
            "" => nix::unistd::gethostname().context("cannot read the host name")?.to_string_lossy().into(),
            name => name.to_owned(),
        };
        let name = name.trim().to_lowercase();
        let valid = !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
        ensure!(valid, "{name:?} is not a valid Node name: set --hostname-override to this Node's name");
        Ok(name)
    }

    fn node_ip(&self) -> Result<Option<IpAddr>> {
        let text = &self.settings.bind_address;
        let invalid =
            || self.error(Name("bindAddress", "--bind-address"), format!("{text:?} is not an IP address"));
        Ok(Some(parse_ip(text).ok_or_else(invalid)?).filter(|address| !address.is_unspecified()))
    }

    fn activation(&mut self, own: &Own, healthz_address: Option<SocketAddr>) -> Result<Option<Activation>> {
        const STATUS_PORT: u16 = 10349;
        let Some(label) = own.activate_on_label.clone() else {
            if own.status_bind_address.is_some() || own.handover_timeout.is_some() {
                let warning =
                    "--status-bind-address and --handover-timeout have no effect without --activate-on-label";
                self.warnings.push(warning.into());
            }
            return Ok(None);
        };
        ensure!(
            own.manifests.is_none(),
            "--activate-on-label needs an API server, so it cannot be used with --manifests"
        );
        ensure!(
            healthz_address.is_some(),
            "--activate-on-label needs kube-proxy's --healthz-bind-address, to see whether kube-proxy is running"
        );
        let text = own.status_bind_address.as_deref().unwrap_or("0.0.0.0");
        let status_address = socket_address(text, STATUS_PORT).filter(|address| address.port() > 0);
        Ok(Some(Activation {
            label,
            status_address: status_address.ok_or_else(|| {
                anyhow!("--status-bind-address: {text:?} is not an address such as 0.0.0.0:10349")
            })?,
            handover_timeout: own.handover_timeout.unwrap_or(Duration::from_hours(1)),
        }))
    }

    fn listen_address(&self, name: Name, text: &str, port: u16) -> Result<Option<SocketAddr>> {
        let invalid =
            || self.error(name, format!("{text:?} is not an address such as 0.0.0.0:{port} or [::]:{port}"));
        let address = socket_address(text, port).filter(|address| address.port() > 0);
        (!text.is_empty()).then(|| address.ok_or_else(invalid)).transpose()
    }

    /// kube-proxy reads `ipvs.scheduler` only in ipvs mode, so in another mode no value is an error.
    fn scheduler(&mut self, own: Option<Scheduler>, mode: Mode) -> Result<Scheduler> {
        let name = Name("ipvs.scheduler", "--ipvs-scheduler");
        let text = self.settings.ipvs.scheduler.as_str();
        let scheduler = match (own, parse_scheduler(text)) {
            _ if text.is_empty() => own.unwrap_or(Scheduler::RoundRobin),
            (Some(own), _) => {
                if own.name() != text {
                    self.warn(name, format!("overridden by --scheduler={own}"));
                }
                own
            }
            (None, parsed) if mode == Mode::Ipvs => parsed.map_err(|why| self.error(name, why))?,
            (None, Ok(scheduler)) => {
                let mode = mode.name();
                self.warn(
                    name,
                    format!("{scheduler} is used, although kube-proxy ignored it in {mode} mode"),
                );
                scheduler
            }
            (None, Err(why)) => {
                self.warn(name, format!("ignored outside ipvs mode: {why}"));
                Scheduler::RoundRobin
            }
        };
        self.warnings.extend(concentration_notice(scheduler).map(|notice| format!("scheduler {notice}")));
        Ok(scheduler)
    }

    fn masquerade(&mut self, mode: Mode) -> Result<(bool, u32)> {
        let Settings { iptables, nftables, .. } = self.settings;
        let (all, bit, section, other) = match mode {
            Mode::Nftables => (nftables.masquerade_all, nftables.masquerade_bit, "nftables", "iptables"),
            _ => (iptables.masquerade_all, iptables.masquerade_bit, "iptables", "nftables"),
        };
        if !all && (iptables.masquerade_all || nftables.masquerade_all) {
            let message = format!("has no effect in {} mode: set {section}.masqueradeAll", mode.name());
            self.warn(Name(&format!("{other}.masqueradeAll"), "--masquerade-all"), message);
        }
        let bit =
            self.within(Name(&format!("{section}.masqueradeBit"), "--iptables-masquerade-bit"), bit, 0..=31)?;
        Ok((all, 1 << bit))
    }

    fn sync_period(&mut self, mode: Mode) -> Result<Duration> {
        let Settings { iptables, ipvs, nftables, .. } = self.settings;
        let (period, least, flag) = match mode {
            Mode::Iptables => (iptables.sync_period, iptables.min_sync_period, "--iptables"),
            Mode::Ipvs => (ipvs.sync_period, ipvs.min_sync_period, "--ipvs"),
            Mode::Nftables => (nftables.sync_period, nftables.min_sync_period, "--iptables"),
        };
        let section = mode.name();
        if period <= GoDuration::ZERO {
            let name = Name(&format!("{section}.syncPeriod"), &format!("{flag}-sync-period"));
            return Err(self.error(name, "must be greater than zero"));
        }
        let name = Name(&format!("{section}.minSyncPeriod"), &format!("{flag}-min-sync-period"));
        if least < GoDuration::ZERO {
            return Err(self.error(name, format!("{least} is negative")));
        }
        if least > period {
            return Err(self.error(name, format!("{least} is longer than the sync period, {period}")));
        }
        if least > GoDuration::seconds(1) {
            self.warn(name, "has no effect: each change is applied at once");
        }
        Ok(period.length())
    }

    /// kube-proxy checks `ipvs.excludeCIDRs` only in ipvs mode. Its valid entries count in any mode.
    fn ipvs_exclude_cidrs(&mut self, mode: Mode) -> Result<Vec<IpNet>> {
        let name = Name("ipvs.excludeCIDRs", "--ipvs-exclude-cidrs");
        let texts = &self.settings.ipvs.exclude_cidrs;
        if mode == Mode::Ipvs {
            return self.cidrs(name, texts.iter().map(String::as_str));
        }
        for text in texts.iter().filter(|text| parse_cidr(text).is_none()).take(MAX_REPORTED) {
            self.warn(name, format!("ignored outside ipvs mode: {text:?} is not a CIDR"));
        }
        Ok(texts.iter().filter_map(|text| parse_cidr(text)).collect())
    }

    /// Refuses a negative value of the timeouts that are in use.
    fn check_timeouts(&self, mode: Mode) -> Result<()> {
        let conntrack = &self.settings.conntrack;
        let mut timeouts = vec![
            (Name("configSyncPeriod", "--config-sync-period"), self.settings.config_sync_period),
            (
                Name("conntrack.tcpEstablishedTimeout", "--conntrack-tcp-timeout-established"),
                conntrack.tcp_established_timeout.unwrap_or_default(),
            ),
            (
                Name("conntrack.tcpCloseWaitTimeout", "--conntrack-tcp-timeout-close-wait"),
                conntrack.tcp_close_wait_timeout.unwrap_or_default(),
            ),
            (Name("conntrack.udpTimeout", "--conntrack-udp-timeout"), conntrack.udp_timeout),
            (
                Name("conntrack.udpStreamTimeout", "--conntrack-udp-timeout-stream"),
                conntrack.udp_stream_timeout,
            ),
        ];
        if mode == Mode::Ipvs {
            timeouts.extend(ipvs_timeouts(self.settings));
        }
        match timeouts.into_iter().find(|&(_, timeout)| timeout < GoDuration::ZERO) {
            Some((name, timeout)) => Err(self.error(name, format!("{timeout} is negative"))),
            None => Ok(()),
        }
    }

    fn cluster_cidrs(&self) -> Result<Vec<IpNet>> {
        let name = Name("clusterCIDR", "--cluster-cidr");
        let text = &self.settings.cluster_cidr;
        if text.trim().is_empty() {
            return Ok(Vec::new());
        }
        let cidrs = self.cidrs(name, text.split(','))?;
        match cidrs[..] {
            [_] => Ok(cidrs),
            [first, second] if Family::of(first.addr()) != Family::of(second.addr()) => Ok(cidrs),
            _ => Err(self.error(name, "must be one CIDR, or one for each IP family")),
        }
    }

    /// As in kube-proxy, only the setting that the chosen way of detecting pods uses is checked.
    fn detect_local(&self) -> Result<DetectLocal> {
        let it = self.settings;
        let required = |name, value: &String| match value.is_empty() {
            true => Err(self.error(name, format!("must be set for {}", it.detect_local_mode))),
            false => Ok(value.clone()),
        };
        Ok(match it.detect_local_mode.as_str() {
            "" | "ClusterCIDR" => DetectLocal::ClusterCidr(self.cluster_cidrs()?),
            "NodeCIDR" => DetectLocal::NodeCidr,
            "BridgeInterface" => {
                let name = Name("detectLocal.bridgeInterface", "--pod-bridge-interface");
                DetectLocal::BridgeInterface(required(name, &it.detect_local.bridge_interface)?)
            }
            "InterfaceNamePrefix" => {
                let name = Name("detectLocal.interfaceNamePrefix", "--pod-interface-name-prefix");
                DetectLocal::InterfaceNamePrefix(required(name, &it.detect_local.interface_name_prefix)?)
            }
            other => {
                let message =
                    format!("{other:?} is not ClusterCIDR, NodeCIDR, BridgeInterface or InterfaceNamePrefix");
                return Err(self.error(Name("detectLocalMode", "--detect-local-mode"), message));
            }
        })
    }

    fn node_port_addresses(&mut self, mode: Mode) -> Result<NodePortAddresses> {
        let it = self.settings;
        let name = Name("nodePortAddresses", "--nodeport-addresses");
        let mut list =
            NodePortAddresses::parse(&it.node_port_addresses, mode).map_err(|why| self.error(name, why))?;
        let named = list.names_loopback(Family::V4);
        let (localhost, remedy) = match mode {
            Mode::Iptables => {
                (it.iptables.localhost_node_ports != Some(false), "while localhostNodePorts is false".into())
            }
            Mode::Ipvs => (false, "in ipvs mode".into()),
            Mode::Nftables => (
                named && NFTABLES_LOCALHOST.is_enabled(&it.feature_gates),
                format!("in nftables mode without the feature gate {}", NFTABLES_LOCALHOST.name),
            ),
        };
        list.localhost = localhost && list.covers_localhost();
        if named && !localhost {
            self.warn(name, format!("NodePorts are not served on 127.0.0.1 {remedy}"));
        }
        if list.names_loopback(Family::V6) {
            self.warn(name, "NodePorts are not served on ::1");
        }
        Ok(list)
    }

    /// Only values that someone chose are named: kubeadm writes out every default.
    fn warn_of_inert_settings(&mut self, mode: Mode) {
        let it = self.settings;
        let client = &it.client_connection;
        let encodings = ["application/vnd.kubernetes.protobuf", "application/json"];
        let file_only = [
            ("clientConnection.acceptContentTypes", !client.accept_content_types.is_empty()),
            ("clientConnection.burst", client.burst != 10),
            ("clientConnection.contentType", !encodings.contains(&client.content_type.as_str())),
            ("clientConnection.qps", client.qps != 5.0),
            ("configSyncPeriod", it.config_sync_period != GoDuration::seconds(15 * 60)),
            ("enableProfiling", it.enable_profiling),
            ("logging.vmodule", !it.logging.vmodule.is_empty()),
            ("portRange", !it.port_range.is_empty()),
            ("showHiddenMetricsForVersion", !it.show_hidden_metrics_for_version.is_empty()),
            ("windowsRunAsService", it.windows_run_as_service),
            ("winkernel", it.winkernel != Default::default()),
        ];
        for (field, _) in file_only.into_iter().filter(|&(_, chosen)| chosen) {
            self.warn(Name(field, field), "has no effect");
        }
        if it.ipvs.strict_arp {
            let message = "has no effect: viplane does not assign Service addresses to any \
                 device, so the node does not answer ARP for them";
            self.warn(Name("ipvs.strictARP", "--ipvs-strict-arp"), message);
        }
        for (name, timeout) in ipvs_timeouts(it) {
            if mode != Mode::Ipvs && timeout != GoDuration::ZERO {
                self.warn(name, "has no effect outside ipvs mode");
            }
        }
        let other_gates = it.feature_gates.keys().filter(|gate| !feature_gates::has_effect(gate));
        for gate in other_gates.take(MAX_REPORTED) {
            self.warn(Name("featureGates", "--feature-gates"), format!("{gate} has no effect"));
        }
    }
}

fn ipvs_timeouts(settings: &Settings) -> [(Name<'static>, GoDuration); 3] {
    [
        (Name("ipvs.tcpTimeout", "--ipvs-tcp-timeout"), settings.ipvs.tcp_timeout),
        (Name("ipvs.tcpFinTimeout", "--ipvs-tcpfin-timeout"), settings.ipvs.tcp_fin_timeout),
        (Name("ipvs.udpTimeout", "--ipvs-udp-timeout"), settings.ipvs.udp_timeout),
    ]
}

fn master(text: &str) -> Result<Uri> {
    let url = if text.contains("://") { text.parse() } else { format!("https://{text}").parse::<Uri>() };
    let valid = |url: &Uri| {
        matches!(url.scheme_str(), Some("http" | "https")) && url.host().is_some_and(|it| !it.is_empty())
    };
    url.ok()
        .filter(valid)
        .ok_or_else(|| anyhow!("--master: {text:?} is not a URL such as https://192.0.2.1:6443"))
}

fn xdp_interfaces(list: Vec<String>) -> Result<Vec<String>> {
    let mut names = words(list);
    let impossible = |name: &&String| {
        name.len() > 15 || name.contains(|c: char| c == '/' || c.is_whitespace() || c.is_control())
    };
    if let Some(name) = names.iter().find(impossible) {
        bail!("--xdp-interfaces: {name:?} is not a valid device name");
    }
    names.sort();
    names.dedup();
    Ok(names)
}

fn snat_ports(mut ranges: Vec<RangeInclusive<u16>>) -> Result<Vec<RangeInclusive<u16>>> {
    ranges.sort_by_key(|range| *range.start());
    ensure!(ranges.len() <= 2, "--snat-ports: give at most two ranges");
    ensure!(
        ranges.windows(2).all(|pair| pair[0].end() < pair[1].start()),
        "--snat-ports: the ranges overlap"
    );
    Ok(ranges)
}

pub(super) fn conntrack(settings: &Settings, cpus: u64) -> Conntrack {
    let it = &settings.conntrack;
    let floor = u64::from(it.min.unwrap_or(0));
    let per_core = it.max_per_core.filter(|&entries| entries > 0);
    Conntrack {
        max: per_core.map(|entries| (u64::from(entries) * cpus).min(1_048_576).max(floor)),
        tcp_established: it.tcp_established_timeout.and_then(GoDuration::timeout),
        tcp_close_wait: it.tcp_close_wait_timeout.and_then(GoDuration::timeout),
        udp: it.udp_timeout.timeout(),
        udp_stream: it.udp_stream_timeout.timeout(),
        tcp_be_liberal: it.tcp_be_liberal,
    }
}

fn flow_timeouts(settings: &Settings, conntrack: &Conntrack, mode: Mode) -> FlowTimeouts {
    let ipvs = |value: GoDuration| value.timeout().filter(|_| mode == Mode::Ipvs);
    let it = &settings.ipvs;
    FlowTimeouts {
        established: ipvs(it.tcp_timeout).or(conntrack.tcp_established).unwrap_or(Duration::from_hours(24)),
        half_closed: conntrack.tcp_close_wait.unwrap_or(Duration::from_hours(1)),
        closed: ipvs(it.tcp_fin_timeout).unwrap_or(Duration::from_secs(60)),
        udp: ipvs(it.udp_timeout).or(conntrack.udp).unwrap_or(Duration::from_secs(30)),
        udp_stream: ipvs(it.udp_timeout).or(conntrack.udp_stream).unwrap_or(Duration::from_secs(120)),
    }
}

/// The machine's CPUs, not the container's share of them, since conntrack serves the whole node.
fn online_cpus() -> u64 {
    let count = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        (last.parse::<u64>().ok()? + 1).checked_sub(first.parse().ok()?)
    };
    let online = std::fs::read_to_string("/sys/devices/system/cpu/online").unwrap_or_default();
    let listed: Option<u64> = online.trim().split(',').map(count).sum();
    listed.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, |cpus| cpus.get() as u64))
}
