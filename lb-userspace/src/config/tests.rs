//! Flags and files mean what they mean to kube-proxy, and what cannot be honoured is named.

pub(crate) mod manual;

use std::fs;
use std::io::{Read, Seek};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use lb_common::Scheduler;
use tempfile::TempDir;
use tokio::time::timeout;

use super::*;
use crate::model::Node;

/// The output of `kubeadm config print init-defaults`, for Kubernetes 1.34.
const KUBEADM: &str = include_str!("tests/kubeadm.yaml");
const HEAD: &str = "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\n";

fn invoke(flags: &str) -> Result<Invocation, String> {
    let words = ["lb-agent", "--hostname-override=node-a"].into_iter().chain(flags.split_whitespace());
    load_from(words).map_err(|error| format!("{error:#}"))
}

/// The configuration of `node-a` under these flags.
pub(crate) fn from_flags(flags: &str) -> Config {
    match invoke(flags).unwrap() {
        Invocation::Run(config) => config,
        other => panic!("{other:?}"),
    }
}

fn saved(text: &str) -> (TempDir, PathBuf) {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("config.conf");
    fs::write(&path, text).unwrap();
    (folder, path)
}

fn from_file(text: &str, flags: &str) -> Config {
    let (_folder, path) = saved(text);
    from_flags(&format!("--config={} {flags}", path.display()))
}

#[track_caller]
fn assert_warns(config: &Config, expected: &[&str]) {
    let warnings = &config.warnings;
    assert_eq!(warnings.len(), expected.len(), "{warnings:#?}");
    for part in expected {
        assert!(warnings.iter().any(|warning| warning.contains(part)), "no {part:?} in {warnings:#?}");
    }
}

#[test]
fn of_a_repeated_key_the_last_counts() {
    let config = from_file(&format!("{HEAD}mode: iptables\nmode: ipvs\n"), "");
    assert_eq!(config.mode, Mode::Ipvs);
    assert_warns(&config, &["config.conf:4: mode: is repeated"]);
}

#[test]
fn the_file_that_kubeadm_writes_means_the_defaults() {
    let defaults = from_flags("--kubeconfig=/var/lib/kube-proxy/kubeconfig.conf");
    let others = format!("kind: InitConfiguration\n---\n---\n{KUBEADM}---\n");
    for text in [KUBEADM, &KUBEADM.replace('\n', "\r\n"), &format!("\u{feff}{KUBEADM}"), &others] {
        let effective = defaults.effective.clone();
        let config = Config { file: None, file_text: String::new(), effective, ..from_file(text, "") };
        assert_eq!(format!("{config:#?}"), format!("{defaults:#?}"));
    }
    assert_warns(&defaults, &[]);
    assert_eq!(defaults.healthz_address, "0.0.0.0:10256".parse().ok());
    assert_eq!(defaults.metrics_address, "127.0.0.1:10249".parse().ok());
    assert_eq!((defaults.scheduler, defaults.masquerade_mark), (Scheduler::RoundRobin, 0x4000));
    assert_eq!((defaults.sync_period.as_secs(), defaults.oom_score_adj), (30, -999));
}

#[test]
fn every_flag_of_kube_proxy_is_taken() {
    let config = from_flags(
        "--bind-address=192.0.2.1 --bind-address-hard-fail --boot-id-file=/b --cleanup=false \
         --cluster-cidr=10.244.0.0/16,fd00::/56 --config= --config-sync-period=1m --conntrack-max-per-core 1 \
         --conntrack-min=500000 --conntrack-tcp-be-liberal --conntrack-tcp-timeout-close-wait=2m \
         --conntrack-tcp-timeout-established=2h --conntrack-udp-timeout=5s --conntrack-udp-timeout-stream=6s \
         --detect-local-mode=BridgeInterface --feature-gates=PreferSameTrafficDistribution=false \
         --healthz-bind-address=:: --init-only=0 --iptables-localhost-nodeports=false \
         --iptables-masquerade-bit=3 --iptables-min-sync-period=0s --iptables-sync-period=9s \
         --ipvs-exclude-cidrs=10.1.0.0/16 --ipvs-min-sync-period=0s --ipvs-scheduler=mh --ipvs-strict-arp \
         --ipvs-sync-period=7s --ipvs-tcp-timeout=15m --ipvs-tcpfin-timeout=3s --ipvs-udp-timeout=0 \
         --kube-api-burst=1 --kube-api-content-type=x --kube-api-qps=1 --kubeconfig /k --log-flush-frequency=1s \
         --log-json-info-buffer-size=0 --log-json-split-stream --log-text-info-buffer-size=0 \
         --log-text-split-stream --logging-format=json --machine-id-file=/m --masquerade_all \
         --master=192.0.2.2:6443,https://[fd00::2] --metrics-bind-address= --nodeport-addresses=primary \
         --oom-score-adj -5 --pod-bridge-interface=cni0 --pod-interface-name-prefix=veth --profiling \
         --proxy-mode=ipvs --show-hidden-metrics-for-version=1.33 -v=2 --version=false --vmodule=a=1",
    );
    assert_eq!((config.mode, config.scheduler.name(), config.sync_period.as_secs()), (Mode::Ipvs, "mh", 7));
    assert_eq!((config.healthz_address, config.metrics_address), ("[::]:10256".parse().ok(), None));
    assert_eq!(config.masters, ["https://192.0.2.2:6443", "https://[fd00::2]"]);
    assert_eq!(config.detect_local, DetectLocal::BridgeInterface("cni0".into()));
    assert_eq!((config.masquerade_all, config.masquerade_mark, config.oom_score_adj), (true, 8, -5));
    assert_eq!((config.conntrack.max, config.max_flows), (Some(500_000), 500_000));
    assert_eq!(lifetimes(&config), [900, 120, 3, 5, 6]);
    assert!(
        config.log_json && config.bind_hard_fail && config.conntrack.tcp_be_liberal && !config.node_hints
    );
    assert_eq!(config.warnings.iter().filter(|it| it.contains("has no effect")).count(), 15);
}

fn lifetimes(config: &Config) -> [u64; 5] {
    let it = config.flow_timeouts;
    [it.established, it.half_closed, it.closed, it.udp, it.udp_stream].map(|time| time.as_secs())
}

#[test]
fn zero_leaves_a_sysctl_alone_and_is_never_a_size_or_a_lifetime() {
    let conntrack = "conntrack: {maxPerCore: 0, min: 0, tcpCloseWaitTimeout: 0s, tcpEstablishedTimeout: 0}";
    let text = format!("{HEAD}mode: ipvs\nipvs: {{syncPeriod: 0s, tcpTimeout: 0s}}\n{conntrack}");
    let config = from_file(&text, "--max-flows=0 --max-frontends=0 --max-backends=0");
    assert_eq!(config.conntrack, Conntrack::default());
    assert_eq!(lifetimes(&config), [86_400, 3600, 60, 30, 120]);
    assert_eq!([config.max_flows, config.max_frontends, config.max_backends], [262_144, 131_072, 1_048_576]);
    assert_eq!(config.sync_period.as_secs(), 30);
}

#[test]
fn the_file_replaces_kube_proxys_flags_and_says_so() {
    let text = format!(
        "{HEAD}hostnameOverride: other\nmode: ipvs\nipvs: {{scheduler: lc}}\nlogging: {{verbosity: 4}}"
    );
    let config = from_file(&text, "--masquerade-all --kubeconfig=/k --fast-path=off -v 1");
    assert_eq!((config.masquerade_all, &config.kubeconfig, config.fast_path), (false, &None, false));
    assert_eq!((&*config.node_name, config.verbosity, config.scheduler.name()), ("node-a", 1, "lc"));
    assert_warns(&config, &["--masquerade-all is ignored", "--kubeconfig is ignored"]);
}

#[test]
fn the_mode_selects_the_section() {
    let config = |mode| from_file(&format!("{HEAD}mode: {mode}\niptables: {{masqueradeAll: true}}"), "");
    assert!(config("ipvs").masquerade_all && !config("nftables").masquerade_all);
    assert_warns(&config("nftables"), &["config.conf:4: iptables.masqueradeAll: has no effect in nftables"]);
}

#[test]
fn settings_without_effect_are_named() {
    let fields = "clusterCidr: x\nenableProfiling: true\nfeatureGates: {New: true}\n\
                  ipvs: {strictARP: true, udpTimeout: 1m, scheduler: dh}\niptables: {minSyncPeriod: 5s}";
    let expected = [
        ":3: clusterCidr: unknown field",
        ":4: enableProfiling",
        ":5: featureGates: New",
        ":6: ipvs.strictARP",
        ":6: ipvs.udpTimeout",
        ":7: iptables.minSyncPeriod",
        ":6: ipvs.scheduler: dh is used",
        "dh picks a backend by the destination address",
    ];
    assert_warns(&from_file(&format!("{HEAD}{fields}"), ""), &expected);
}

#[test]
fn what_the_mode_does_not_use_is_not_checked() {
    for (fields, warning) in [
        ("ipvs: {excludeCIDRs: [10.0.0.1]}", Some("ipvs.excludeCIDRs: ignored outside ipvs mode")),
        ("ipvs: {scheduler: fastest}", Some("ipvs.scheduler: ignored outside ipvs mode")),
        ("ipvs: {tcpTimeout: -1s}", Some("ipvs.tcpTimeout: has no effect")),
        ("ipvs: {syncPeriod: -1s}\nnftables: {masqueradeBit: 99, minSyncPeriod: -1s}", None),
        ("detectLocalMode: NodeCIDR\nclusterCIDR: 10.0.0.0/16,10.1.0.0/16,none", None),
    ] {
        let config = from_file(&format!("{HEAD}{fields}"), "");
        assert_warns(&config, warning.as_slice());
        assert_eq!((config.scheduler, config.ipvs_exclude_cidrs), (Scheduler::RoundRobin, vec![]));
    }
}

#[test]
fn ipvs_settings_that_are_valid_count_in_any_mode() {
    let text = format!("{HEAD}mode: nftables\nipvs: {{scheduler: sh, excludeCIDRs: [10.0.0.0/8]}}");
    let config = from_file(&text, "");
    assert_eq!((config.scheduler, config.ipvs_exclude_cidrs.len()), (Scheduler::SourceHash, 1));
    assert_warns(
        &config,
        &[":4: ipvs.scheduler: sh is used, although kube-proxy ignored it in nftables mode"],
    );
}

#[test]
fn a_leading_zero_means_octal() {
    assert_eq!(from_file(&format!("{HEAD}iptables: {{masqueradeBit: 016}}"), "").masquerade_mark, 1 << 14);
}

#[test]
fn nothing_in_a_document_of_another_kind_is_an_error() {
    let other = "kind: InitConfiguration\na: !!binary /w==\na: 18446744073709551616\n";
    let config = from_file(&format!("{other}---\n{HEAD}mode: ipvs"), "");
    assert_eq!((config.mode, config.warnings), (Mode::Ipvs, vec![]));
}

#[test]
fn a_misspelt_field_is_named_at_any_depth() {
    let fields = "ipvs: {strictArp: true}\nlogging: {options: {json: {splitStreams: true}}}";
    let expected = [":3: ipvs.strictArp: unknown", ":4: logging.options.json.splitStreams: unknown"];
    assert_warns(&from_file(&format!("{HEAD}{fields}"), ""), &expected);
}

/// Finding the line of each would take quadratic time.
#[test]
fn only_the_first_of_many_unknown_keys_are_named() {
    let keys = |indent| String::from_iter((0..1000).map(|n| format!("{indent}key{n}: true\n")));
    let warnings = from_file(&format!("{HEAD}{}featureGates:\n{}", keys(""), keys("  ")), "").warnings;
    assert_eq!(warnings.len(), 20 + 1 + 20);
    assert!(warnings[20].ends_with("980 more unknown fields, ignored"), "{}", warnings[20]);
}

#[test]
fn a_named_feature_gate_overrides_its_stage() {
    for (gates, external_ips, node_hints) in [
        ("AllAlpha=false", true, true),
        ("AllBeta=false", true, false),
        ("AllBeta=false,PreferSameTrafficDistribution=true", true, true),
        ("AllowServiceExternalIPs=false", false, true),
        ("AllowServiceExternalIPs=false,AllAlpha=true,AllBeta=true", false, true),
    ] {
        let file = format!("{HEAD}featureGates: {{{}}}", gates.replace('=', ": "));
        for config in [from_flags(&format!("--feature-gates={gates}")), from_file(&file, "")] {
            assert_eq!((config.external_ips, config.node_hints), (external_ips, node_hints), "{gates}");
            assert_warns(&config, &[]);
        }
    }
}

#[test]
fn a_bad_flag_is_refused_by_name() {
    for flag in [
        "--no-such-flag",
        "--proxy-mode=kernelspace",
        "--scheduler=fastest",
        "--ipvs-scheduler=fastest --proxy-mode=ipvs",
        "--ipvs-exclude-cidrs=10.0.0.1 --proxy-mode=ipvs",
        "--ipvs-tcp-timeout=-1s --proxy-mode=ipvs",
        "--iptables-min-sync-period=-1s",
        "--cluster-cidr=10.0.0.0/8,10.1.0.0/16",
        "--bind-address=host",
        "--healthz-bind-address=0.0.0.0:0",
        "--nodeport-addresses=eth0",
        "--iptables-masquerade-bit=32",
        "--iptables-sync-period=0",
        "--iptables-min-sync-period=1h",
        "--conntrack-udp-timeout=-1s",
        "--oom-score-adj=1001",
        "--detect-local-mode=Guess",
        "--feature-gates=A",
        "--logging-format=xml",
        "--master=ftp://host",
        "--fast-path=maybe",
        "--xdp-interfaces=a/b",
        "--snat-ports=1-9,5-20",
        "--activate-on-label=proxy",
        "--activate-on-label=a=b,c=d",
        "--activate-on-label=a=b --manifests=folder",
        "--activate-on-label=a=b --healthz-bind-address=",
        "--status-bind-address=host --activate-on-label=a=b",
        "--handover-timeout=-1s",
    ] {
        let error = invoke(flag).unwrap_err();
        assert!(error.contains(flag.split('=').next().unwrap()), "{flag}: {error}");
    }
}

#[test]
fn a_bad_file_is_refused_with_its_line_and_field() {
    let edited = |old, new| KUBEADM.replacen(old, new, 1);
    for (text, expected) in [
        (
            edited("scheduler: \"\"", "scheduler: WLC").replace("mode: \"\"", "mode: ipvs"),
            ":36: ipvs.scheduler: \"WLC\" is not a scheduler",
        ),
        (edited("burst: 0", "burst: \"0\""), ":6: clientConnection.burst: invalid type: string"),
        (edited("udpTimeout: 0s", "udpTimeout: 30"), ":19: conntrack.udpTimeout: \"30\" is not a duration"),
        (edited("Mode: \"\"", "Mode: BridgeInterface"), ":21: detectLocal.bridgeInterface: must be set"),
        (edited("v1alpha1", "v2"), ":1: apiVersion: expected"),
        (KUBEADM[..400].into(), "config.conf:"),
        (format!("{HEAD}---\n{HEAD}"), ":5: kind: the file has more than one"),
        ("kind: ConfigMap".into(), "save only the ConfigMap's config.conf"),
        (String::new(), "is empty"),
    ] {
        let (_folder, path) = saved(&text);
        let error = invoke(&format!("--config={}", path.display())).unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn node_ports_listen_as_in_the_mode() {
    let node = Node { addresses: vec![[192, 0, 2, 1].into()], ..Node::default() };
    for (flags, expected) in [
        ("", "192.0.2.1 10.0.0.1 127.0.0.1 fd00::1"),
        ("--proxy-mode=ipvs", "192.0.2.1 10.0.0.1 fd00::1"),
        ("--iptables-localhost-nodeports=false", "192.0.2.1 10.0.0.1 fd00::1"),
        ("--proxy-mode=nftables", "192.0.2.1 fd00::1"),
        ("--proxy-mode=nftables --nodeport-addresses=all", "192.0.2.1 10.0.0.1 fd00::1"),
        ("--proxy-mode=nftables --nodeport-addresses=primary,localhost", "192.0.2.1"),
        (
            "--proxy-mode=nftables --nodeport-addresses=primary,localhost --feature-gates=AllAlpha=true",
            "192.0.2.1 127.0.0.1",
        ),
        ("--nodeport-addresses=10.0.0.0/8,fd99::/16", "10.0.0.1"),
        ("--nodeport-addresses=primary,localhost", "192.0.2.1 127.0.0.1"),
    ] {
        let list = from_flags(flags).node_port_addresses;
        let all = ["192.0.2.1", "10.0.0.1", "127.0.0.1", "fd00::1", "::1"].into_iter();
        let open: Vec<_> = all.filter(|text| list.allows(text.parse().unwrap(), &node)).collect();
        assert_eq!(open.join(" "), expected, "{flags}");
    }
}

#[test]
fn one_shot_flags_never_start_the_proxy() {
    assert!(matches!(invoke("--cleanup"), Ok(Invocation::Cleanup(_))));
    assert!(matches!(invoke("--init-only"), Ok(Invocation::InitOnly(_))));
    let (flags, (_folder, path)) = ("--proxy-mode=ipvs --ipvs-tcp-timeout=90s --masquerade-all", saved(""));
    assert!(matches!(invoke(&format!("{flags} --write-config-to={}", path.display())), Ok(Invocation::Done)));
    assert_eq!(from_file(&fs::read_to_string(path).unwrap(), "").effective, from_flags(flags).effective);
}

#[tokio::test]
async fn only_other_valid_settings_count_as_a_change_of_the_file() {
    let (_folder, path) = saved(KUBEADM);
    let config = from_flags(&format!("--config={}", path.display()));
    let mut changed = Box::pin(file_changed(&config));
    for text in ["", &KUBEADM[..400], &format!("{HEAD}mode: new"), &format!("# A note.\n{KUBEADM}")] {
        fs::write(&path, text).unwrap();
        assert!(timeout(Duration::from_millis(150), &mut changed).await.is_err(), "{text}");
    }
    fs::write(&path, format!("{HEAD}mode: ipvs")).unwrap();
    timeout(Duration::from_secs(30), changed).await.unwrap();
}

#[test]
fn the_json_log_has_one_object_on_each_line() {
    let mut file = Arc::new(tempfile::tempfile().unwrap());
    let subscriber = logging::subscriber(&from_flags("--logging-format=json"), file.clone(), false);
    tracing::subscriber::with_default(subscriber, || {
        tracing::warn!(service = "a/\"b", "two\nlines");
        tracing::debug!("too detailed");
    });
    let mut log = String::new();
    file.rewind().and_then(|()| file.read_to_string(&mut log)).unwrap();
    let entry: serde_json::Value = serde_json::from_str(&log).unwrap();
    assert_eq!(log.lines().count(), 1);
    assert_eq!([&entry["level"], &entry["message"], &entry["service"]], ["WARN", "two\nlines", "a/\"b"]);
}
