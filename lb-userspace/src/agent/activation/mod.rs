//! `--activate-on-label`: moving a node from kube-proxy to viplane and back, by a label of its Node.
//!
//! A process has one [`Phase`], which it works out from the label and from what is on the node. When that phase is
//! over, the process executes itself again. So a change of phase is a restart, which the datapath is built to outlive,
//! and an agent that is killed during a move goes on from where the node is.

mod gauges;
mod going_back;
mod healthz;
mod pace;
mod standby;
mod taking_over;

use std::{env, os::unix::process::CommandExt, pin::pin, process::Command, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use lb_common::Handover;
use tokio::{
    signal::unix::{SignalKind, signal},
    time::{sleep, timeout},
};
use tracing::info;

use self::gauges::Gauges;
use super::{preflight, run};
use crate::{
    background::Background,
    config::{Activation, Config, Phase},
    datapath::Pins,
    source::NodeLabel,
};

/// How long a start waits for the API server before it chooses a phase without the label.
const LABEL_PATIENCE: Duration = Duration::from_secs(2);
const LABEL_POLL: Duration = Duration::from_millis(200);

/// The variable by which a process tells the next why its phase ended.
///
/// The next may wait long for the API server, and a second check of kube-proxy could fail on a new Service.
const CAUSE: &str = "VIPLANE_PHASE_ENDED_BY";
const LABEL_SET: &str = "label-set";
const LABEL_REMOVED: &str = "label-removed";
const KUBE_PROXY_READY: &str = "kube-proxy-ready";

/// Runs until a signal comes. It does not return from a change of phase.
pub(super) async fn run(config: &Config, activation: &Activation) -> Result<()> {
    // A container's first process ignores a signal for which it has no handler.
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let _hangup = signal(SignalKind::hangup())?;
    preflight::check_capabilities()?;
    let label = Arc::new(NodeLabel::watch(config, &activation.label).await?);
    let _ = timeout(LABEL_PATIENCE, label.become_known()).await;
    let cause = env::var(CAUSE).ok();
    let has_label = label.is_set().or(cause.as_ref().map(|cause| cause == LABEL_SET));
    let phase = first_phase(config, has_label, cause.as_deref() == Some(KUBE_PROXY_READY)).await;
    let handover = if has_label == Some(false) { Handover::ToKubeProxy } else { Handover::FromKubeProxy };
    info!("the node is in the phase {}", phase.name());

    let (config, gauges) = (Config { phase, ..config.clone() }, Gauges::new(phase));
    // It reads the node's rules and flows, which can take seconds.
    let observer = Background::start("activation")?;
    let observing = observer.handle().spawn(observe(
        config.clone(),
        activation.clone(),
        handover,
        label.clone(),
        gauges.clone(),
    ));
    let mut serving = pin!(async {
        match phase {
            Phase::Standby => standby::run(&config, activation, label.clone(), &gauges).await,
            _ => run::run(&config, handover, |registry| gauges.register(registry)).await,
        }
    });
    let cause = tokio::select! {
        outcome = &mut serving => return outcome,
        _ = terminate.recv() => return Ok(()),
        _ = interrupt.recv() => return Ok(()),
        cause = observing => cause.context("the activation thread has failed")?,
        () = label_becomes(phase != Phase::Active, &label) => {
            let change = if phase == Phase::Active { "has lost" } else { "has" };
            info!("the Node {change} the label {}", activation.label);
            if phase == Phase::Active { LABEL_REMOVED } else { LABEL_SET }
        }
    };
    let error = Command::new(env::current_exe()?).args(env::args_os().skip(1)).env(CAUSE, cause).exec();
    Err(error).context("cannot start the next phase")
}

async fn first_phase(config: &Config, has_label: Option<bool>, kube_proxy_is_ready: bool) -> Phase {
    match has_label {
        Some(true) => Phase::Active,
        _ if !Pins::default().root().exists() => Phase::Standby,
        // This phase serves every Service and removes nothing, which is safe with or without the label.
        None => Phase::WaitingForKubeProxy,
        Some(false) => going_back::phase(config, kube_proxy_is_ready).await,
    }
}

async fn label_becomes(wanted: bool, label: &NodeLabel) {
    while label.is_set() != Some(wanted) {
        sleep(LABEL_POLL).await;
    }
}

/// Does the phase's own work. If that ends the phase, it returns the [`CAUSE`].
async fn observe(
    config: Config,
    activation: Activation,
    handover: Handover,
    label: Arc<NodeLabel>,
    gauges: Gauges,
) -> &'static str {
    let timeout = activation.handover_timeout;
    match config.phase {
        Phase::Standby => std::future::pending().await,
        Phase::Active => taking_over::remove_leftovers(&config, timeout, &gauges).await,
        // The phase was chosen without the label.
        Phase::WaitingForKubeProxy if handover != Handover::ToKubeProxy => {
            label_becomes(false, &label).await;
            return LABEL_REMOVED;
        }
        Phase::WaitingForKubeProxy => going_back::wait_for_kube_proxy(&config).await,
        Phase::Draining => going_back::drain(timeout).await,
    }
    KUBE_PROXY_READY
}
