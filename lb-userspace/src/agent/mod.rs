//! The agent: a loop that writes Services to the maps, a thread for the node's network, and a sweeper.
//!
//! The datapath does not need it to run. So whatever it does leaves a state from which traffic flows and
//! from which the next agent can go on.

mod activation;
mod alarms;
mod catalog;
mod checks;
mod conntrack;
mod devices;
mod failures;
mod faults;
mod firewall;
mod flow_table;
mod locations;
mod metrics;
mod nat;
mod network;
mod preflight;
mod reconcile;
mod reload;
mod run;
mod served;
mod service_health;
mod settings;
mod statuses;
mod supervisor;
mod sweeper;
mod timer;
mod troubled;
mod uninstall;
mod validate;

use std::{io, process::ExitCode};

use anyhow::Result;
use lb_common::Handover;
use tokio::runtime::{Builder, Runtime};
use tracing::{error, info, warn};

use self::uninstall::Conntrack;
use crate::{
    config::{self, Config, Invocation},
    host::{self, sysctl},
    model::printable,
};

/// Does what the command line asks.
pub fn main() -> ExitCode {
    crate::heap::configure_malloc();
    let outcome = match config::load() {
        Ok(Invocation::Done) => Ok(()),
        Ok(Invocation::Run(config)) if config.check_only => {
            perform(&config, || runtime()?.block_on(validate::validate(&config)))
        }
        Ok(Invocation::Run(config)) => perform(&config, || runtime()?.block_on(serve(&config))),
        Ok(Invocation::Cleanup(config)) => perform(&config, clean_up),
        Ok(Invocation::InitOnly(config)) => perform(&config, || prepare(&config)),
        Err(error) => {
            eprintln!("lb-agent: {}", printable(&format!("{error:#}")));
            return ExitCode::FAILURE;
        }
    };
    if let Err(error) = outcome {
        error!("{}", printable(&format!("{error:#}")));
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn perform(config: &Config, task: impl FnOnce() -> Result<()>) -> Result<()> {
    config::init_logging(config);
    for warning in &config.warnings {
        warn!("{}", printable(warning));
    }
    task()
}

fn runtime() -> io::Result<Runtime> {
    Builder::new_current_thread().enable_all().build()
}

async fn serve(config: &Config) -> Result<()> {
    match &config.activation {
        Some(activation) => activation::run(config, activation).await,
        None => run::run(config, Handover::Manual, |_| ()).await,
    }
}

/// Does what takes more privilege than the running agent needs.
fn prepare(config: &Config) -> Result<()> {
    preflight::check_kernel()?;
    preflight::mount_bpffs()?;
    let applied = sysctl::apply(&settings::sysctls(config));
    for warning in applied.warnings.iter().chain(&applied.fast_path.err()) {
        warn!("{warning}");
    }
    info!("the node is prepared");
    Ok(())
}

/// Removes all that any agent has added, whatever its version.
fn clean_up() -> Result<()> {
    preflight::check_capabilities()?;
    let _lock = host::lock()?;
    runtime()?.block_on(async { uninstall::uninstall(Conntrack::Restore) })?;
    info!("removed viplane's programs, maps, device, routes and rules");
    Ok(())
}
