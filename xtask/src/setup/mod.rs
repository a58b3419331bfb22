//! `cargo xtask setup`: install what is missing, and say so first.
//!
//! Each task calls the functions for what it needs. They are quick and silent when nothing is missing.

mod debian;
mod kubernetes;
mod released;
mod rust;

use std::fmt::Display;
use std::fs::{self, File};

use anyhow::{Context, Result};

use self::debian::NEIGHBOURS;
pub use self::debian::{NETWORK_TOOLS, Package, VM_TOOLS, packages, refresh_package_lists};
use self::kubernetes::controllers;
pub use self::kubernetes::{actionlint, cluster_programs, control_plane, helm, kube_proxy};
pub use self::released::earlier_agents;
pub use self::rust::{bpf_toolchain, linters};
use crate::workspace;

/// The options of `cargo xtask setup`.
#[derive(clap::Args)]
pub struct Options {
    /// Also install what the tests, the VM and the benchmarks need
    #[arg(long)]
    all: bool,
}

/// Runs the task.
pub fn run(options: &Options) -> Result<()> {
    bpf_toolchain()?;
    linters()?;
    if options.all {
        test_programs()?;
        earlier_agents()?;
        packages(VM_TOOLS)?;
    }
    println!("Ready: `cargo build --release` builds lb-agent and lbctl.");
    Ok(())
}

/// Installs every program that a test runs.
pub fn test_programs() -> Result<()> {
    packages(&[NETWORK_TOOLS, NEIGHBOURS].concat())?;
    control_plane()?;
    controllers()?;
    kube_proxy()?;
    helm()?;
    kubernetes::promtool()?;
    actionlint()
}

/// Makes other tasks wait to change the cache folder until the result is dropped.
pub fn lock_cache() -> Result<File> {
    let cache = workspace::cache();
    let lock = fs::create_dir_all(&cache).and_then(|()| File::create(cache.join("lock")));
    let lock = lock.with_context(|| format!("cannot write to {}", cache.display()))?;
    lock.lock()?;
    Ok(lock)
}

/// Tells the user what is about to be installed.
pub fn announce(what: impl Display) {
    eprintln!("Installing {what}");
}

/// A command that installs packages from conda-forge, and no other channel, into `prefix`.
pub fn micromamba(prefix: &std::path::Path) -> std::process::Command {
    let mut command = crate::process::command("micromamba");
    command.args(["create", "--yes", "--quiet", "--override-channels", "--channel=conda-forge", "--prefix"]);
    command.arg(prefix);
    command
}
