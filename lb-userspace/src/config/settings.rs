//! kube-proxy's `KubeProxyConfiguration`, filled from a file or from flags, with its defaults.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use anyhow::{Result, anyhow, bail};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::flags::Proxy;
use super::go::{self, GoDuration};
use crate::files::{Document, MAX_REPORTED, unknown_fields};
use crate::model::parse_ip;

const API_VERSION: &str = "kubeproxy.config.k8s.io/v1alpha1";
pub(super) const KIND: &str = "KubeProxyConfiguration";
pub(super) const HEALTHZ_PORT: u16 = 10256;
pub(super) const METRICS_PORT: u16 = 10249;

/// Declares sections of the file. An absent field has the zero value, as in Go.
macro_rules! sections {
    ($($name:ident { $($field:ident $(as $key:literal)?: $type:ty,)+ })+) => {$(
        #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
        #[serde(default, rename_all = "camelCase", expecting = "a mapping")]
        pub(super) struct $name {
            $($(#[serde(rename = $key)])? pub $field: $type,)+
        }
    )+};
}

sections! {
    Settings {
        api_version: String,
        kind: String,
        bind_address: String,
        bind_address_hard_fail: bool,
        client_connection: ClientConnection,
        cluster_cidr as "clusterCIDR": String,
        config_sync_period: GoDuration,
        conntrack: Conntrack,
        detect_local: DetectLocal,
        detect_local_mode: String,
        enable_profiling: bool,
        feature_gates: BTreeMap<String, bool>,
        healthz_bind_address: String,
        hostname_override: String,
        iptables: Iptables,
        ipvs: Ipvs,
        logging: Logging,
        metrics_bind_address: String,
        mode: String,
        nftables: Nftables,
        node_port_addresses: Vec<String>,
        oom_score_adj: Option<i32>,
        port_range: String,
        show_hidden_metrics_for_version: String,
        windows_run_as_service: bool,
        winkernel: Winkernel,
    }
    ClientConnection {
        accept_content_types: String,
        burst: u32,
        content_type: String,
        kubeconfig: String,
        qps: f64,
    }
    Conntrack {
        max_per_core: Option<u32>,
        min: Option<u32>,
        tcp_be_liberal: bool,
        tcp_close_wait_timeout: Option<GoDuration>,
        tcp_established_timeout: Option<GoDuration>,
        udp_stream_timeout: GoDuration,
        udp_timeout: GoDuration,
    }
    DetectLocal {
        bridge_interface: String,
        interface_name_prefix: String,
    }
    Iptables {
        localhost_node_ports: Option<bool>,
        masquerade_all: bool,
        masquerade_bit: Option<i32>,
        min_sync_period: GoDuration,
        sync_period: GoDuration,
    }
    Ipvs {
        exclude_cidrs as "excludeCIDRs": Vec<String>,
        min_sync_period: GoDuration,
        scheduler: String,
        strict_arp as "strictARP": bool,
        sync_period: GoDuration,
        tcp_fin_timeout: GoDuration,
        tcp_timeout: GoDuration,
        udp_timeout: GoDuration,
    }
    Nftables {
        masquerade_all: bool,
        masquerade_bit: Option<i32>,
        min_sync_period: GoDuration,
        sync_period: GoDuration,
    }
    Logging {
        flush_frequency: Value,
        format: String,
        options: Value,
        verbosity: u32,
        vmodule: Vec<Value>,
    }
    // Only the names of these are checked: they have no effect, so no value is an error.
    LoggingOptions {
        json: LogStreamOptions,
        text: LogStreamOptions,
    }
    LogStreamOptions {
        info_buffer_size: Value,
        split_stream: Value,
    }
    Winkernel {
        enable_dsr as "enableDSR": bool,
        forward_health_check_vip: bool,
        network_name: String,
        root_hns_endpoint_name: String,
        source_vip: String,
    }
}

impl Settings {
    /// Reads the file's document. Unknown fields are tolerated, as kube-proxy tolerates them.
    pub fn from_document(document: &Document, warnings: &mut Vec<String>) -> Result<Self> {
        let value = document.value()?;
        let mut settings: Self = document.decode(&value)?;
        if settings.api_version != API_VERSION {
            bail!(document.message("apiVersion", format!("expected {API_VERSION}")));
        }
        for field in document.repeated_keys() {
            warnings.push(document.message(&field, "is repeated: the last value is used"));
        }
        let mut unknown = unknown_fields::<Self>(value);
        let in_options = unknown_fields::<LoggingOptions>(settings.logging.options.clone());
        unknown.extend(in_options.iter().map(|field| format!("logging.options.{field}")));
        for field in unknown.iter().take(MAX_REPORTED) {
            warnings.push(document.message(field, "unknown field, ignored"));
        }
        if let Some(more @ 1..) = unknown.len().checked_sub(MAX_REPORTED) {
            warnings.push(document.message("", format!("{more} more unknown fields, ignored")));
        }
        settings.fill_defaults();
        Ok(settings)
    }

    /// Lays flags over the defaults. Unlike in a file, an empty or zero value stands.
    pub fn from_flags(flags: Proxy) -> Result<Self> {
        let mut it = Self { bind_address: flags.bind_address.unwrap_or_default(), ..Self::default() };
        it.fill_defaults();
        set(&mut it.bind_address_hard_fail, flags.bind_address_hard_fail);
        set(&mut it.client_connection.kubeconfig, flags.kubeconfig);
        set(&mut it.cluster_cidr, flags.cluster_cidr);
        set(&mut it.conntrack.max_per_core, flags.conntrack_max_per_core);
        set(&mut it.conntrack.min, flags.conntrack_min);
        set(&mut it.conntrack.tcp_be_liberal, flags.conntrack_tcp_be_liberal);
        set(&mut it.conntrack.tcp_close_wait_timeout, flags.conntrack_tcp_timeout_close_wait);
        set(&mut it.conntrack.tcp_established_timeout, flags.conntrack_tcp_timeout_established);
        set(&mut it.conntrack.udp_stream_timeout, flags.conntrack_udp_timeout_stream);
        set(&mut it.conntrack.udp_timeout, flags.conntrack_udp_timeout);
        set(&mut it.detect_local.bridge_interface, flags.pod_bridge_interface);
        set(&mut it.detect_local.interface_name_prefix, flags.pod_interface_name_prefix);
        set(&mut it.detect_local_mode, flags.detect_local_mode);
        set(&mut it.healthz_bind_address, flags.healthz_bind_address);
        set(&mut it.iptables.localhost_node_ports, flags.iptables_localhost_nodeports);
        set(&mut it.iptables.masquerade_all, flags.masquerade_all);
        set(&mut it.iptables.masquerade_bit, flags.iptables_masquerade_bit);
        set(&mut it.iptables.min_sync_period, flags.iptables_min_sync_period);
        set(&mut it.iptables.sync_period, flags.iptables_sync_period);
        set(&mut it.ipvs.min_sync_period, flags.ipvs_min_sync_period);
        set(&mut it.ipvs.scheduler, flags.ipvs_scheduler);
        set(&mut it.ipvs.strict_arp, flags.ipvs_strict_arp);
        set(&mut it.ipvs.sync_period, flags.ipvs_sync_period);
        set(&mut it.ipvs.tcp_fin_timeout, flags.ipvs_tcpfin_timeout);
        set(&mut it.ipvs.tcp_timeout, flags.ipvs_tcp_timeout);
        set(&mut it.ipvs.udp_timeout, flags.ipvs_udp_timeout);
        set(&mut it.metrics_bind_address, flags.metrics_bind_address);
        set(&mut it.mode, flags.proxy_mode);
        set(&mut it.oom_score_adj, flags.oom_score_adj);
        set_port(&mut it.healthz_bind_address, flags.healthz_port);
        set_port(&mut it.metrics_bind_address, flags.metrics_port);
        it.ipvs.exclude_cidrs = words(flags.ipvs_exclude_cidrs);
        it.node_port_addresses = words(flags.nodeport_addresses);
        let Iptables { masquerade_all, masquerade_bit, min_sync_period, sync_period, .. } = it.iptables;
        it.nftables = Nftables { masquerade_all, masquerade_bit, min_sync_period, sync_period };
        for gate in words(flags.feature_gates) {
            let pair = gate.split_once('=').and_then(|(name, on)| Some((name, go::boolean(on.trim()).ok()?)));
            let (name, on) =
                pair.ok_or_else(|| anyhow!("--feature-gates: {gate:?} is not NAME=true or NAME=false"))?;
            it.feature_gates.insert(name.trim().into(), on);
        }
        Ok(it)
    }

    fn fill_defaults(&mut self) {
        let ipv6 = parse_ip(&self.bind_address).is_some_and(|address| address.is_ipv6());
        let (any, loopback) = if ipv6 { ("[::]", "[::1]") } else { ("0.0.0.0", "127.0.0.1") };
        fill(&mut self.api_version, API_VERSION);
        fill(&mut self.kind, KIND);
        fill(&mut self.bind_address, "0.0.0.0");
        fill(&mut self.client_connection.burst, 10u32);
        fill(&mut self.client_connection.content_type, "application/vnd.kubernetes.protobuf");
        fill(&mut self.client_connection.qps, 5.0);
        fill(&mut self.config_sync_period, GoDuration::seconds(15 * 60));
        fill(&mut self.conntrack.max_per_core, 32768);
        fill(&mut self.conntrack.min, 131072);
        fill(&mut self.conntrack.tcp_close_wait_timeout, GoDuration::seconds(3600));
        fill(&mut self.conntrack.tcp_established_timeout, GoDuration::seconds(24 * 3600));
        fill(&mut self.detect_local_mode, "ClusterCIDR");
        fill(&mut self.healthz_bind_address, format!("{any}:{HEALTHZ_PORT}"));
        fill(&mut self.iptables.localhost_node_ports, true);
        fill(&mut self.iptables.masquerade_bit, 14);
        fill(&mut self.iptables.min_sync_period, GoDuration::seconds(1));
        fill(&mut self.iptables.sync_period, GoDuration::seconds(30));
        fill(&mut self.ipvs.sync_period, GoDuration::seconds(30));
        fill(&mut self.logging.flush_frequency, "5s");
        fill(&mut self.logging.format, "text");
        fill(&mut self.metrics_bind_address, format!("{loopback}:{METRICS_PORT}"));
        fill(&mut self.mode, "iptables");
        fill(&mut self.nftables.masquerade_bit, 14);
        fill(&mut self.nftables.min_sync_period, GoDuration::seconds(1));
        fill(&mut self.nftables.sync_period, GoDuration::seconds(30));
        fill(&mut self.oom_score_adj, -999);
    }
}

/// The words of a list flag, in which `--flag=` is an empty list.
pub(super) fn words(list: Vec<String>) -> Vec<String> {
    list.iter().map(|word| word.trim()).filter(|word| !word.is_empty()).map(String::from).collect()
}

fn set<T>(field: &mut T, flag: Option<impl Into<T>>) {
    if let Some(value) = flag {
        *field = value.into();
    }
}

fn fill<T: Default + PartialEq>(field: &mut T, default: impl Into<T>) {
    if *field == T::default() {
        *field = default.into();
    }
}

/// The deprecated port flags, for which zero means off.
fn set_port(address: &mut String, port: Option<u16>) {
    match (port, socket_address(address, 0)) {
        (Some(0), _) => address.clear(),
        (Some(port), Some(old)) => *address = SocketAddr::new(old.ip(), port).to_string(),
        _ => {}
    }
}

/// Parses `IP` or `IP:PORT`.
pub(super) fn socket_address(text: &str, default_port: u16) -> Option<SocketAddr> {
    let ip =
        |text: &str| parse_ip(text.strip_prefix('[').and_then(|it| it.strip_suffix(']')).unwrap_or(text));
    if let Some(address) = ip(text) {
        return Some(SocketAddr::new(address, default_port));
    }
    let (host, port) = text.rsplit_once(':')?;
    Some(SocketAddr::new(ip(host)?, port.parse().ok()?))
}
