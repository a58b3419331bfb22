//! `cargo xtask cluster`: take the chart through its life on a real cluster of two nodes.
//!
//! This side makes the images and the chart. `isolate.sh` then starts a cluster in namespaces, on this machine or in
//! the VM, and runs one of the `scenarios`. Those do what `docs/install.md` and `docs/migration.md` tell an operator to do.

mod runtime;
mod tools_image;

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use clap::ValueEnum;

use crate::dist::{self, LOCAL_REPOSITORY, Programs, chart, image};
use crate::setup::{self, Package};
use crate::tally::Tally;
use crate::vm::{self, Series};
use crate::{process, root, workspace};

/// None of these packages has a daemon.
const TOOLS: &[Package] = &[
    Package::new("bpftool", "bpftool"),
    Package::new("kmod", "kmod"),
    Package::new("dnsmasq-base", "dnsmasq"),
];

/// The options of `cargo xtask cluster`.
#[derive(clap::Args)]
pub struct Options {
    /// What to run, each on a new cluster [default: all]
    scenarios: Vec<Scenario>,
    /// Run the cluster in the VM instead of on this machine's kernel
    #[arg(long)]
    vm: bool,
    /// The kernel to boot. Implies --vm [default: 6.1]
    #[arg(long)]
    kernel: Option<Series>,
    /// The mode in which kube-proxy runs [default: nftables, or ipvs in the VM]
    #[arg(long, value_name = "MODE")]
    kube_proxy_mode: Option<Mode>,
    #[command(flatten)]
    programs: Programs,
}

#[derive(Clone, Copy, ValueEnum)]
enum Scenario {
    /// Move each node from kube-proxy and back by its label alone
    Labels,
    /// Install, upgrade and uninstall the chart, and move with its tasks
    Tasks,
}

#[derive(Clone, Copy, ValueEnum)]
enum Mode {
    Nftables,
    Iptables,
    Ipvs,
}

/// Runs the task.
pub fn run(options: &Options) -> Result<()> {
    let series = options.kernel.or(options.vm.then_some(Series::V6_1));
    let kernel = series.map(vm::prepare).transpose()?;
    let mode = options.kube_proxy_mode.unwrap_or(if kernel.is_some() { Mode::Ipvs } else { Mode::Nftables });
    setup::packages(&[setup::NETWORK_TOOLS, TOOLS].concat())?;
    setup::control_plane()?;
    setup::kube_proxy()?;
    setup::cluster_programs()?;
    let (runtime, coredns) = (runtime::unpack()?, runtime::coredns()?);

    let folder = dist::empty_folder("cluster")?;
    std::fs::create_dir(folder.join("work"))?;
    let files = [
        ("TOOLS_IMAGE", tools_image::write(&runtime, coredns.as_deref(), &folder)?),
        ("IMAGE", image::viplane(&options.programs.obtain()?, LOCAL_REPOSITORY, &folder)?),
        ("CHART", chart::package(LOCAL_REPOSITORY, &folder)?),
        ("WORK", folder.join("work")),
        ("RUNTIME", runtime),
    ];
    let switches = [("HAS_COREDNS", coredns.is_some()), ("IN_VM", kernel.is_some())];

    let mut total = Tally::default();
    let scenarios =
        if options.scenarios.is_empty() { Scenario::value_variants() } else { &options.scenarios };
    for scenario in scenarios {
        let command = || {
            let mut bash = process::command("bash");
            bash.envs(files.clone()).envs(switches.map(|(name, on)| (name, on.to_string())));
            bash.env("MODE", name(&mode)).arg(workspace::root().join("xtask/src/cluster/isolate.sh"));
            bash.arg(name(scenario));
            bash
        };
        println!("Scenario {}, with kube-proxy in {} mode", name(scenario), name(&mode));
        total += match &kernel {
            Some(kernel) => vm::run_alone(kernel, command)?,
            None => run_natively(command())?,
        };
    }
    total.conclude()
}

/// Runs a command that prints KTAP, as root.
fn run_natively(command: Command) -> Result<Tally> {
    let mut command = root::elevate(command)?;
    let mut child = command.stdout(Stdio::piped()).spawn().context("cannot start bash")?;
    let mut tally = Tally::default();
    for line in BufReader::new(child.stdout.take().context("bash has no output")?).split(b'\n') {
        let line = line?;
        let line = String::from_utf8_lossy(&line);
        tally.read(&line);
        println!("  {line}");
    }
    Ok(tally.ended(child.wait()?.success()))
}

/// A value as it is written on the command line.
fn name(value: &impl ValueEnum) -> String {
    value.to_possible_value().expect("no value is hidden").get_name().to_owned()
}
