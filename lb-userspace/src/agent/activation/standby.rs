//! Standing by beside kube-proxy: nothing of viplane's is on the node, and the agent only says what a move would meet.

use std::{
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use prometheus_client::registry::Registry;
use tokio::time::timeout;
use tracing::{info, warn};

use super::gauges::Gauges;
use crate::{
    agent::uninstall::{Conntrack, uninstall},
    cli::doctor::{self, Level},
    config::{self, Activation, Config},
    datapath::Pins,
    firewall::NODE_PORTS,
    host,
    http::StandbyServer,
    model::printable,
    source::NodeLabel,
};

/// The checks run this often, or less often if they would take over 1% of a CPU.
const CHECK_PERIOD: Duration = Duration::from_secs(30);

pub(super) async fn run(
    config: &Config,
    activation: &Activation,
    label: Arc<NodeLabel>,
    gauges: &Gauges,
) -> Result<()> {
    let _lock = host::lock()?;
    let was_installed = Pins::default().root().exists();
    // Connections that have been on the fast path still need those sysctls, and an agent without privilege could not
    // set them again for the next move. This also removes the device that `--init-only` has made.
    uninstall(Conntrack::Keep)?;
    if was_installed {
        info!("removed viplane's programs, maps, device, routes and rules: the node is kube-proxy's again");
    }
    let mut registry = Registry::default();
    gauges.register(&mut registry);
    // An agent that cannot read its Node must hold up a rolling update.
    let _server =
        StandbyServer::listen(activation.status_address, registry, move || label.is_set().is_some())?;

    let (mut logged, mut reconfigured) = (Vec::new(), pin!(config::file_changed(config)));
    loop {
        let started = Instant::now();
        let complaints =
            examine(config, gauges).unwrap_or_else(|error| vec![format!("cannot run the checks: {error:#}")]);
        for complaint in complaints.iter().filter(|it| !logged.contains(*it)) {
            warn!("before moving this node: {}", printable(complaint));
        }
        logged = complaints;
        if timeout(CHECK_PERIOD.max(100 * started.elapsed()), &mut reconfigured).await.is_ok() {
            bail!("the configuration file has changed: restart lb-agent");
        }
    }
}

/// Runs `lbctl doctor`'s checks, sets the gauges, and returns what is wrong.
fn examine(config: &Config, gauges: &Gauges) -> Result<Vec<String>> {
    let options =
        doctor::Options { service_cidr: Vec::new(), node_port_range: NODE_PORTS, nat: Some(config.nat) };
    let findings = doctor::examine(&options, &Pins::default())?;
    for check in findings.iter().map(|finding| finding.check) {
        for (level, name) in [(Level::Warning, "warning"), (Level::Failure, "failure")] {
            let count = findings.iter().filter(|it| it.check == check && it.level == level).count();
            gauges.findings.get_or_create(&[("check", check), ("level", name)]).set(count as i64);
        }
    }
    Ok(findings
        .into_iter()
        .filter_map(|it| Some(format!("{}; remedy: {}", it.message, it.remedy?)))
        .collect())
}
