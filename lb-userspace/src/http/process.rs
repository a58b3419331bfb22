//! The standard `process_*` metrics, read from `/proc` at each scrape.

use std::fmt;
use std::fs::{read_dir, read_to_string};

use nix::sys::resource::{Resource, getrlimit};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;

use crate::config::Phase;

/// Adds the metrics that an agent has in every phase.
pub(super) fn register(registry: &mut Registry, phase: Phase) {
    let build = Family::<_, Gauge>::default();
    build.get_or_create(&[("version", env!("CARGO_PKG_VERSION"))]).set(1);
    registry.register("viplane_build_info", "The agent's version", build);
    let is_installed = ConstGauge::new(i64::from(phase != Phase::Standby));
    registry.register(
        "viplane_datapath_installed",
        "Whether viplane's datapath is installed on the node",
        is_installed,
    );
    registry.register_collector(Box::new(Process));
}

/// The unit of times in `/proc`, on every architecture that Kubernetes runs on.
const TICKS_PER_SECOND: f64 = 100.0;

#[derive(Debug)]
struct Process;

impl Collector for Process {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let read = |path| read_to_string(path).unwrap_or_default();
        let [stat, status, system] = ["/proc/self/stat", "/proc/self/status", "/proc/stat"].map(read);
        // Fields are numbered from 1 in proc(5). The second is the command, which may hold anything.
        let seconds = |field: usize| {
            let ticks: f64 = stat.rsplit_once(')')?.1.split_whitespace().nth(field - 3)?.parse().ok()?;
            Some(ticks / TICKS_PER_SECOND)
        };
        let bytes = |key| number_after(&status, key).map(|kibibytes| kibibytes * 1024.0);
        if let Some((user, kernel)) = seconds(14).zip(seconds(15)) {
            encoder
                .encode_descriptor(
                    "process_cpu_seconds",
                    "User and system CPU time.",
                    None,
                    MetricType::Counter,
                )?
                .encode_counter::<NoLabelSet, _, f64>(&(user + kernel), None)?;
        }
        let started = number_after(&system, "btime ").zip(seconds(22)).map(|(boot, after)| boot + after);
        let open = read_dir("/proc/self/fd").ok().map(|entries| entries.count() as f64);
        let limit = getrlimit(Resource::RLIMIT_NOFILE).ok().map(|(soft, _)| soft as f64);
        for (name, help, value) in [
            ("process_resident_memory_bytes", "Resident memory, without BPF maps.", bytes("VmRSS:")),
            ("process_virtual_memory_bytes", "Virtual memory.", bytes("VmSize:")),
            ("process_start_time_seconds", "When the process started, since the epoch.", started),
            ("process_open_fds", "Open file descriptors.", open),
            ("process_max_fds", "The limit on open file descriptors.", limit),
        ] {
            if let Some(value) = value {
                encoder.encode_descriptor(name, help, None, MetricType::Gauge)?.encode_gauge(&value)?;
            }
        }
        Ok(())
    }
}

fn number_after(text: &str, key: &str) -> Option<f64> {
    text.lines().find_map(|line| line.strip_prefix(key))?.split_whitespace().next()?.parse().ok()
}
