//! The command line: kube-proxy's flags and viplane's own, in the syntax of Go's pflag.

use std::ffi::OsString;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use clap::{Arg, ArgAction, Args, Command, CommandFactory, Parser};
use lb_common::{NatChoice, Scheduler};

use super::go::{self, GoDuration};
use crate::model::parse_scheduler;

/// The heading of the flags that a `--config` file replaces.
pub(super) const REPLACED: &str = "kube-proxy's settings (a --config file replaces them all)";
/// The heading of the flags that are accepted only so that kube-proxy's command lines work.
pub(super) const INERT: &str = "Accepted without effect";

/// Balances Kubernetes Services with eBPF, in place of kube-proxy.
#[derive(Debug, Parser)]
#[command(name = "lb-agent", version, disable_version_flag = true, args_override_self = true)]
pub(super) struct Flags {
    /// Read kube-proxy's settings from this KubeProxyConfiguration, and exit when it changes
    #[arg(long, value_name = "FILE")]
    pub config: Option<OsString>,
    /// API server URLs to try in turn, instead of the one in the kubeconfig
    #[arg(long, value_name = "URL,...", value_delimiter = ',')]
    pub master: Vec<String>,
    /// The name of this Node [default: the host name]
    #[arg(long, value_name = "NAME")]
    pub hostname_override: Option<String>,
    /// The log level: 2 for debugging, 5 for tracing [default: 0]
    #[arg(short = 'v', long = "v", value_name = "LEVEL")]
    pub verbosity: Option<u32>,
    /// The format of the log: text or json [default: text]
    #[arg(long, value_name = "FORMAT")]
    pub logging_format: Option<String>,
    /// Validate the flags, the configuration file and the manifests, then exit. It needs no privilege
    #[arg(long)]
    pub check: Option<bool>,
    /// Remove everything that the agent has added to this node, then exit
    #[arg(long)]
    pub cleanup: Option<bool>,
    /// Mount bpffs and set the sysctls, then exit
    #[arg(long)]
    pub init_only: Option<bool>,
    /// Write kube-proxy's settings to this file, then exit
    #[arg(long, value_name = "FILE")]
    pub write_config_to: Option<PathBuf>,
    /// Print the version, then exit
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[arg(value_name = "BOOL", value_parser = ["true", "false", "raw"], hide_possible_values = true)]
    pub version: Option<String>,
    #[command(flatten)]
    pub own: Own,
    #[command(flatten)]
    pub proxy: Proxy,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "viplane's settings")]
pub(super) struct Own {
    /// Read Services and EndpointSlices from this file or folder instead of an API server
    #[arg(long, value_name = "PATH")]
    pub manifests: Option<PathBuf>,
    /// The scheduler for Services without an annotation: rr, wrr, lc, wlc, sh, dh, sed, nq, mh, lblc, lblcr, fo, ovf, twos or random [default: rr]
    #[arg(long, value_name = "NAME", value_parser = parse_scheduler)]
    pub scheduler: Option<Scheduler>,
    /// Read weights from the Pod label viplane/weight. This needs permission to list and watch Pods
    #[arg(long)]
    pub pod_weights: Option<bool>,
    /// Retry unanswered connections on another backend, and eject backends that do not answer or that refuse connections
    #[arg(long, value_name = "on|off", default_value = "on", value_parser = on_off, action = ArgAction::Set)]
    pub backend_health: bool,
    /// Let established Service connections bypass the network stack. `all` includes non-Service traffic
    #[arg(long, value_name = "on|off|all", default_value = "on", value_parser = parse_fast_path)]
    pub fast_path: FastPath,
    /// Whether BPF or netfilter translates a connection's first packets. `auto` uses netfilter only if the node's rules need it
    #[arg(long, value_name = "auto|bpf|netfilter", default_value = "auto", value_parser = parse_nat)]
    pub nat: NatChoice,
    /// Run the fast path, edge and DSR in XDP on these devices
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    pub xdp_interfaces: Vec<String>,
    /// The maximum number of flows [default: conntrack's size, but from 262144 to 1048576]
    #[arg(long, value_name = "N")]
    pub max_flows: Option<u32>,
    /// The maximum number of combinations of Service address, port and protocol [default: 131072]
    #[arg(long, value_name = "N")]
    pub max_frontends: Option<u32>,
    /// The maximum number of backends, summed over all Service ports [default: 1048576]
    #[arg(long, value_name = "N")]
    pub max_backends: Option<u32>,
    /// Source ports for SNAT [default: those outside the ephemeral and NodePort ranges]
    #[arg(long, value_name = "LOW-HIGH,...", value_delimiter = ',', value_parser = port_range)]
    pub snat_ports: Vec<RangeInclusive<u16>>,
    /// Export traffic metrics for each Service
    #[arg(long)]
    pub per_service_metrics: Option<bool>,
    /// Serve Services only while this Node has the label, and otherwise stand by beside kube-proxy
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_label)]
    pub activate_on_label: Option<String>,
    /// With --activate-on-label, where to serve /readyz, /livez and /metrics at all times [default: 0.0.0.0:10349]
    #[arg(long, value_name = "IP[:PORT]")]
    pub status_bind_address: Option<String>,
    /// With --activate-on-label, how long the previous proxy's connections may last after a move [default: 1h]
    #[arg(long, value_name = "DURATION", value_parser = super::go::parse_duration)]
    pub handover_timeout: Option<std::time::Duration>,
}

#[derive(Debug, Args)]
#[command(next_help_heading = REPLACED)]
pub(super) struct Proxy {
    /// How to reach the API server [default: the pod's service account]
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<String>,
    /// Override the Node's primary address. The agent does not listen on it
    #[arg(long, value_name = "IP")]
    pub bind_address: Option<String>,
    /// Where to serve /healthz, /readyz and /livez; empty to disable [default: 0.0.0.0:10256]
    #[arg(long, value_name = "IP[:PORT]")]
    pub healthz_bind_address: Option<String>,
    /// Where to serve /metrics; empty to disable [default: 127.0.0.1:10249]
    #[arg(long, value_name = "IP[:PORT]")]
    pub metrics_bind_address: Option<String>,
    #[arg(long, hide = true)]
    pub healthz_port: Option<u16>,
    #[arg(long, hide = true)]
    pub metrics_port: Option<u16>,
    /// Exit if either address cannot be bound, instead of trying again
    #[arg(long)]
    pub bind_address_hard_fail: Option<bool>,
    /// The kube-proxy mode whose defaults apply: iptables, ipvs or nftables [default: iptables]
    #[arg(long, value_name = "MODE")]
    pub proxy_mode: Option<String>,
    /// The pod CIDR, or one for each IP family. ClusterIP traffic from elsewhere is SNATed
    #[arg(long, value_name = "CIDR[,CIDR]")]
    pub cluster_cidr: Option<String>,
    /// How to detect traffic from pods: ClusterCIDR, NodeCIDR, BridgeInterface or InterfaceNamePrefix [default: ClusterCIDR]
    #[arg(long, value_name = "MODE")]
    pub detect_local_mode: Option<String>,
    /// The pods' bridge, for BridgeInterface
    #[arg(long, value_name = "NAME")]
    pub pod_bridge_interface: Option<String>,
    /// The name prefix of the pods' devices, for InterfaceNamePrefix
    #[arg(long, value_name = "PREFIX")]
    pub pod_interface_name_prefix: Option<String>,
    /// SNAT all ClusterIP traffic
    #[arg(long)]
    pub masquerade_all: Option<bool>,
    /// The bit of the packet mark that flags traffic for SNAT [default: 14]
    #[arg(long, value_name = "BIT")]
    pub iptables_masquerade_bit: Option<i32>,
    /// Where NodePorts listen: CIDRs, primary, localhost or all [default: all; primary in nftables mode]
    #[arg(long, value_name = "CIDR,...", value_delimiter = ',')]
    pub nodeport_addresses: Vec<String>,
    /// Serve NodePorts on 127.0.0.1 in iptables mode [default: true]
    #[arg(long)]
    pub iptables_localhost_nodeports: Option<bool>,
    /// How often to check and repair the node, in iptables and nftables mode [default: 30s]
    #[arg(long, value_name = "DURATION")]
    pub iptables_sync_period: Option<GoDuration>,
    /// How often to check and repair the node, in ipvs mode [default: 30s]
    #[arg(long, value_name = "DURATION")]
    pub ipvs_sync_period: Option<GoDuration>,
    #[arg(long, hide = true)]
    pub iptables_min_sync_period: Option<GoDuration>,
    #[arg(long, hide = true)]
    pub ipvs_min_sync_period: Option<GoDuration>,
    /// The same as --scheduler. It applies in every mode
    #[arg(long, value_name = "NAME")]
    pub ipvs_scheduler: Option<String>,
    /// CIDRs whose IPVS virtual servers the agent must not remove
    #[arg(long, value_name = "CIDR,...", value_delimiter = ',')]
    pub ipvs_exclude_cidrs: Vec<String>,
    /// In ipvs mode, the idle timeout of an established TCP flow
    #[arg(long, value_name = "DURATION")]
    pub ipvs_tcp_timeout: Option<GoDuration>,
    /// In ipvs mode, how long a closed TCP flow is kept [default: 60s]
    #[arg(long, value_name = "DURATION")]
    pub ipvs_tcpfin_timeout: Option<GoDuration>,
    /// In ipvs mode, the idle timeout of a UDP flow
    #[arg(long, value_name = "DURATION")]
    pub ipvs_udp_timeout: Option<GoDuration>,
    #[arg(long, hide = true)]
    pub ipvs_strict_arp: Option<bool>,
    /// The maximum number of conntrack entries per CPU; 0 leaves the limit unchanged [default: 32768]
    #[arg(long, value_name = "N")]
    pub conntrack_max_per_core: Option<u32>,
    /// The minimum for the resulting conntrack limit [default: 131072]
    #[arg(long, value_name = "N")]
    pub conntrack_min: Option<u32>,
    /// The idle timeout of an established TCP flow [default: 24h]
    #[arg(long, value_name = "DURATION")]
    pub conntrack_tcp_timeout_established: Option<GoDuration>,
    /// The idle timeout of a half-closed TCP flow [default: 1h]
    #[arg(long, value_name = "DURATION")]
    pub conntrack_tcp_timeout_close_wait: Option<GoDuration>,
    /// The idle timeout of a brief or unanswered UDP flow [default: 30s, and the sysctl is not changed]
    #[arg(long, value_name = "DURATION")]
    pub conntrack_udp_timeout: Option<GoDuration>,
    /// The idle timeout of a long-lived UDP flow [default: 120s, and the sysctl is not changed]
    #[arg(long, value_name = "DURATION")]
    pub conntrack_udp_timeout_stream: Option<GoDuration>,
    /// Set nf_conntrack_tcp_be_liberal, even with the fast path off
    #[arg(long)]
    pub conntrack_tcp_be_liberal: Option<bool>,
    /// The process's oom_score_adj [default: -999]
    #[arg(long, value_name = "N")]
    pub oom_score_adj: Option<i32>,
    /// Kubernetes feature gates
    #[arg(long, value_name = "NAME=BOOL,...", value_delimiter = ',')]
    pub feature_gates: Vec<String>,
}

const INERT_VALUES: [&str; 13] = [
    "boot-id-file",
    "config-sync-period",
    "kube-api-burst",
    "kube-api-content-type",
    "kube-api-qps",
    "log-flush-frequency",
    "log-json-info-buffer-size",
    "log-text-info-buffer-size",
    "machine-id-file",
    "proxy-port-range",
    "show-hidden-metrics-for-version",
    "stderrthreshold",
    "vmodule",
];
const INERT_SWITCHES: [&str; 5] =
    ["alsologtostderr", "log-json-split-stream", "log-text-split-stream", "logtostderr", "profiling"];

/// The agent's command line, for parsing, man pages and completions.
pub fn command() -> Command {
    let inert = |name| Arg::new(name).long(name).hide(true).help_heading(INERT);
    let switches = INERT_SWITCHES.map(|name| inert(name).value_parser(clap::value_parser!(bool)));
    Flags::command().args(INERT_VALUES.map(inert)).args(switches).mut_args(|arg| {
        // In pflag a boolean stands alone or takes `=VALUE`, and never takes the next word.
        if arg.get_value_parser().type_id() == clap::value_parser!(bool).type_id()
            && arg.get_default_values().is_empty()
        {
            let arg = arg.num_args(0..=1).require_equals(true).default_missing_value("true");
            arg.value_name("BOOL").value_parser(go::boolean)
        } else {
            arg.allow_negative_numbers(true)
        }
    })
}

/// Kubernetes' programs read `_` in a flag's name as `-`.
pub(super) fn normalise(word: OsString) -> OsString {
    match word.to_str().filter(|word| word.starts_with("--")) {
        Some(flag) => {
            let (name, value) = flag.split_at(flag.find('=').unwrap_or(flag.len()));
            format!("{}{value}", name.replace('_', "-")).into()
        }
        None => word,
    }
}

pub(crate) fn parse_nat(text: &str) -> Result<NatChoice, &'static str> {
    NatChoice::from_name(text).ok_or("expected auto, bpf or netfilter")
}

/// The values of `--fast-path`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FastPath {
    Off,
    On,
    All,
}

fn parse_fast_path(text: &str) -> Result<FastPath, String> {
    match on_off(text) {
        Ok(true) => Ok(FastPath::On),
        Ok(false) => Ok(FastPath::Off),
        Err(_) if text == "all" => Ok(FastPath::All),
        Err(_) => Err("expected on, off or all".into()),
    }
}

/// The text becomes a label selector, so it must have no other operator.
fn parse_label(text: &str) -> Result<String, &'static str> {
    let is_name = |name: &str| {
        name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
            && name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.ends_with(|c: char| c.is_ascii_alphanumeric())
    };
    let is_label = text
        .split_once('=')
        .is_some_and(|(key, value)| key.splitn(2, '/').all(is_name) && (value.is_empty() || is_name(value)));
    is_label.then(|| text.into()).ok_or("expected a Node label such as viplane/proxy=viplane")
}

fn on_off(text: &str) -> Result<bool, String> {
    match text {
        "on" => Ok(true),
        "off" => Ok(false),
        // An unquoted `on` in a YAML template arrives as `true`.
        _ => go::boolean(text).map_err(|_| "expected on or off".into()),
    }
}

fn port_range(text: &str) -> Result<RangeInclusive<u16>, String> {
    let ends = text
        .split_once('-')
        .and_then(|(low, high)| Some(low.trim().parse().ok()?..=high.trim().parse().ok()?));
    let valid = |range: &RangeInclusive<u16>| *range.start() > 0 && !range.is_empty();
    ends.filter(valid)
        .ok_or_else(|| "expected LOW-HIGH, with ports between 1 and 65535 and LOW not above HIGH".into())
}
