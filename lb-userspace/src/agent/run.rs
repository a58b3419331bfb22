//! The Service loop, which waits for something to change.

use std::{mem::ManuallyDrop, pin::pin};

use anyhow::{Result, bail};
use lb_common::Handover;
use prometheus_client::registry::Registry;
use tokio::signal::unix::{SignalKind, signal};
use tracing::info;

use super::{
    nat, preflight,
    reconcile::{Agent, VERSION},
    supervisor::Supervisor,
    timer::{TICK, every},
};
use crate::{
    config::{self, Config},
    host,
};

/// Serves Services until a signal comes, and leaves the datapath running. `add_metrics` is called once.
pub(super) async fn run(
    config: &Config,
    handover: Handover,
    add_metrics: impl FnOnce(&mut Registry),
) -> Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut hangup = signal(SignalKind::hangup())?;
    preflight::check_capabilities()?;
    preflight::check_kernel()?;
    // The other threads may be at work until the process ends, so the lock lasts as long.
    let _lock = ManuallyDrop::new(host::lock()?);
    preflight::mount_bpffs()?;
    let adjustments = [host::set_oom_score(config.oom_score_adj), host::raise_file_limit()];
    for error in adjustments.into_iter().filter_map(Result::err) {
        info!("{error:#}");
    }
    info!("lb-agent {VERSION} is starting on {}", config.node_name.escape_debug());

    let mut supervisor = Supervisor::new();
    let mut agent = Agent::start(config, handover, &supervisor).await?;
    agent.http.add_metrics(add_metrics);
    let mut ticks = every(TICK);
    let mut table_checks = every(nat::CHECK_PERIOD);
    let mut reconfigured = pin!(config::file_changed(config));
    loop {
        tokio::select! {
            // The source gathers changes while an earlier one waits to be written.
            update = agent.source.next(), if agent.is_ready() => agent.on_update(update),
            Some(event) = agent.network.next() => agent.on_network_event(event),
            findings = agent.firewall.next() => agent.on_findings(findings),
            verdict = agent.checks.next() => agent.source.set_failure(verdict.service, verdict.target, verdict.failure),
            _ = hangup.recv() => agent.on_hangup(),
            _ = ticks.tick() => agent.on_tick(),
            _ = table_checks.tick(), if agent.has_nftables_tables() => agent.check_nftables_tables(),
            failure = supervisor.failure() => return Err(failure),
            () = &mut reconfigured => bail!("the configuration file has changed: restart lb-agent"),
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
        }
        agent.publish_state();
    }
    info!("stopping; the datapath continues to forward traffic");
    Ok(())
}
