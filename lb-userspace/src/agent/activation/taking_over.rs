//! Removing what kube-proxy has left, once it has stopped and the datapath serves every Service.

use std::time::{Duration, Instant};

use anyhow::Result;
use hyper::StatusCode;
use tokio::time::sleep;
use tracing::{info, warn};

use super::{gauges::Gauges, healthz, pace::pause_after};
use crate::{
    agent::faults::RepeatedError,
    config::Config,
    datapath::{Maps, Pins},
    firewall::kube_proxy_rules,
    kube_proxy::Leftovers,
};

/// A kube-proxy that has started after the agent shows only by writing its rules again. It counts as running this long.
const RETURN_MEMORY: Duration = Duration::from_mins(15);

/// Keeps the node free of kube-proxy's state, and never returns.
pub(super) async fn remove_leftovers(config: &Config, handover_timeout: Duration, gauges: &Gauges) {
    let (mut progress, mut errors) = (Progress::default(), RepeatedError::default());
    loop {
        // kube-proxy has no such path. The agent can answer only once kube-proxy has released the port.
        let answer = healthz::ask(config, "/readyz").await;
        let may_remove = answer == Some(StatusCode::OK) && serves_every_service();
        let started = Instant::now();
        errors.log(Leftovers::count().and_then(|left| {
            publish(&left, gauges);
            progress.observe(&left);
            if may_remove { remove(&left, config, progress.age() >= handover_timeout) } else { Ok(()) }
        }));
        let is_running = answer == Some(StatusCode::NOT_FOUND) || progress.has_kube_proxy_returned();
        gauges.kube_proxy_running.set(is_running.into());
        let is_settled = progress.is_clean && may_remove;
        sleep(if is_settled { config.sync_period } else { pause_after(started.elapsed()) }).await;
    }
}

/// How far the removal has come.
#[derive(Default)]
struct Progress {
    began: Option<Instant>,
    is_clean: bool,
    /// When kube-proxy last wrote rules on a clean node.
    returned: Option<Instant>,
}

impl Progress {
    fn observe(&mut self, left: &Leftovers) {
        let is_clean = *left == Leftovers::default();
        if is_clean && !self.is_clean {
            info!("nothing of kube-proxy's is left on the node");
        } else if self.is_clean && !is_clean {
            warn!("kube-proxy has written its rules again: keep it off the nodes that have the label");
            (self.began, self.returned) = (None, Some(Instant::now()));
        }
        self.is_clean = is_clean;
    }

    /// For how long the removal has been under way. The first call starts it.
    fn age(&mut self) -> Duration {
        self.began.get_or_insert_with(Instant::now).elapsed()
    }

    fn has_kube_proxy_returned(&self) -> bool {
        self.returned.is_some_and(|time| time.elapsed() < RETURN_MEMORY)
    }
}

fn remove(left: &Leftovers, config: &Config, is_overdue: bool) -> Result<()> {
    left.remove(&config.ipvs_exclude_cidrs, is_overdue)?;
    if is_overdue { kube_proxy_rules::stop_translating() } else { Ok(()) }
}

/// A Service that a limit holds back is better served by stale rules than by none.
fn serves_every_service() -> bool {
    Maps::open(&Pins::default()).is_ok_and(|maps| maps.status.get().is_ok_and(|status| status.refused == 0))
}

fn publish(left: &Leftovers, gauges: &Gauges) {
    for (kind, count) in [
        ("nftables_tables", left.nftables_tables),
        ("iptables_chains", left.iptables_chains),
        ("ipsets", left.ipsets),
        ("devices", left.ipvs_virtual_servers.is_some().into()),
        ("ipvs_virtual_servers", left.ipvs_virtual_servers.unwrap_or(0)),
    ] {
        gauges.leftovers.get_or_create(&[("kind", kind)]).set(count as i64);
    }
}
