//! What the kernel must have. Features are probed, since distributions backport them.

use anyhow::Result;
use aya::{
    maps::MapType,
    programs::ProgramType::SchedClassifier,
    sys::{BpfHelper, is_helper_supported, is_map_supported, is_program_supported},
};
use nix::sys::statfs::{BPF_FS_MAGIC, statfs};

use super::{
    finding::{Finding, Level, or_ok},
    node::Node,
};
use crate::{cli::units, hooks, host::kernel};

const BPFFS: &str = "/sys/fs/bpf";
const UPGRADE: &str = "use Linux 6.1 or later, built with CONFIG_BPF_SYSCALL and CONFIG_NET_CLS_BPF";

/// The youngest helpers that the datapath calls.
const HELPERS: [(&str, BpfHelper); 3] = [
    ("bpf_redirect_neigh", BpfHelper::BPF_FUNC_redirect_neigh),
    ("bpf_redirect_peer", BpfHelper::BPF_FUNC_redirect_peer),
    ("bpf_ktime_get_coarse_ns", BpfHelper::BPF_FUNC_ktime_get_coarse_ns),
];

pub fn features(node: &Node<'_>) -> Result<Vec<Finding>> {
    let missing = missing()?;
    if !missing.is_empty() {
        return Ok(vec![
            Level::Failure.finding(format!("the kernel does not support {}", missing.join(", ")), UPGRADE),
        ]);
    }
    let unsupported = kernel::check().into_iter();
    let mut findings: Vec<_> = unsupported.map(|it| Level::Failure.finding(it.cause, it.remedy)).collect();
    if std::fs::read_to_string("/proc/sys/net/core/bpf_jit_enable").is_ok_and(|value| value.trim() == "0") {
        let message = "the BPF JIT compiler is disabled, but viplane's BPF programs require it";
        findings.push(Level::Failure.finding(message, "sysctl -w net.core.bpf_jit_enable=1"));
    }
    if !hooks::has_tcx()? {
        findings.push(without_tcx(&node.network.with_ingress_qdisc()));
    }
    Ok(or_ok(findings, "the kernel supports TCX and all BPF features that viplane needs"))
}

fn missing() -> Result<Vec<&'static str>> {
    if !is_program_supported(SchedClassifier)? {
        return Ok(vec!["tc programs"]);
    }
    let mut missing = Vec::new();
    for (name, helper) in HELPERS {
        missing.extend((!is_helper_supported(SchedClassifier, helper)?).then_some(name));
    }
    missing.extend((!is_map_supported(MapType::RingBuf)?).then_some("ring buffers"));
    Ok(missing)
}

fn without_tcx(with_ingress_qdisc: &[String]) -> Finding {
    let remedy = "use Linux 6.6 or later, or do not set kubernetes.io/egress-bandwidth on any pod";
    if with_ingress_qdisc.is_empty() {
        let message = "the kernel does not support TCX, so viplane cannot serve pods \
             that have an egress bandwidth limit";
        return Level::Warning.finding(message, remedy);
    }
    let devices = units::some_of(with_ingress_qdisc);
    Level::Failure.finding(
        format!(
            "the kernel does not support TCX, so viplane cannot attach to devices \
             that have an `ingress` qdisc: {devices}"
        ),
        remedy,
    )
}

pub fn bpffs(_: &Node<'_>) -> Result<Vec<Finding>> {
    Ok(vec![if statfs(BPFFS).is_ok_and(|found| found.filesystem_type() == BPF_FS_MAGIC) {
        Finding::ok(format!("the BPF file system is mounted at {BPFFS}"))
    } else {
        let remedy = format!(
            "the Helm chart mounts it for you. If you do not use the chart, run: mount -t bpf bpf {BPFFS}"
        );
        Level::Warning.finding(format!("the BPF file system is not mounted at {BPFFS}"), remedy)
    }])
}
