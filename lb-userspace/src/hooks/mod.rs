//! Keeping the datapath's programs on the devices that need them.
//!
//! Attachments outlive the agent. Nothing here holds one open or removes one on drop.

mod attachments;
mod batch;
mod clsact;
mod hook;
mod pins;
mod state;
mod sys;
mod tcx;
mod xdp;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use anyhow::{Context, Result};
use aya::Ebpf;
use tracing::warn;

pub use self::{
    attachments::{Attachment, Mode, detach_all, list},
    hook::Hook,
    state::Attached,
    tcx::is_supported as has_tcx,
};
use self::{
    batch::{Batch, Job, Programs},
    hook::{HOOKS, program_name},
    pins::Pins,
    state::{DesiredHooks, Outcome},
};
use crate::{
    datapath::Program,
    host::{self, Hooked, Inventory, Link, Netlink},
};

/// The state of all devices, not only of those that the last call touched.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Report {
    /// The devices that are served, by index.
    pub devices: BTreeMap<u32, Attached>,
    /// Why others are not. The caller logs these.
    pub faults: Vec<String>,
    /// The same for the devices of pods, each of which matters to its pod alone.
    pub pod_faults: Vec<String>,
    /// What costs speed or may cause trouble, such as XDP failing. Each is logged once, here.
    pub warnings: Vec<String>,
    /// No hook was touched, as when the verifier refuses a program: what ran before still runs.
    pub refused: bool,
}

/// Attaches programs, and remembers enough to touch only the devices that change.
pub struct Hooks {
    pins: Pins,
    /// Whether the kernel has TCX, once asked.
    tcx: Option<bool>,
    /// The ID of the attached egress program, which stands for its whole BPF object.
    object: Option<u32>,
    programs: Programs,
    devices: BTreeMap<u32, (DesiredHooks, Outcome)>,
    /// Whether `devices` can be taken to describe the kernel.
    verified: bool,
    warned: BTreeSet<String>,
}

impl Hooks {
    /// `pins` is a directory in bpffs for this module alone. It is created when needed.
    pub fn new(pins: &Path) -> Self {
        Self {
            pins: Pins::new(pins),
            tcx: None,
            object: None,
            programs: Programs::default(),
            devices: BTreeMap::new(),
            verified: false,
            warned: BTreeSet::new(),
        }
    }

    /// Makes the next [`reconcile`](Self::reconcile) check every hook, and retry what failed.
    /// The kernel announces no change to a TCX or XDP link, so call it periodically.
    pub fn verify(&mut self) {
        self.verified = false;
    }

    /// Says whether anyone has attached or detached a TCX program, which the kernel does not announce.
    /// The next [`reconcile`](Self::reconcile) then looks after the devices concerned.
    pub(crate) fn poll(&mut self) -> bool {
        for (&index, (_, outcome)) in &mut self.devices {
            outcome.outdated |= outcome.tcx.iter().any(|hook| hook.has_changed(index));
        }
        self.devices.values().any(|(_, outcome)| outcome.outdated)
    }

    /// Puts the programs of `ebpf` on the devices of `inventory`, in place of any earlier ones.
    pub fn reconcile(&mut self, ebpf: &mut Ebpf, inventory: &Inventory, xdp_interfaces: &[String]) -> Report {
        let refusal = self.update(ebpf, inventory, xdp_interfaces).err();
        let mut report = self.report(inventory, xdp_interfaces);
        report.refused = refusal.is_some();
        report.faults.extend(refusal.map(|error| format!("{error:#}")));
        for warning in report.warnings.iter().filter(|&warning| !self.warned.contains(warning)) {
            warn!("{warning}");
        }
        self.warned = report.warnings.iter().cloned().collect();
        report
    }

    fn update(&mut self, ebpf: &mut Ebpf, inventory: &Inventory, xdp_interfaces: &[String]) -> Result<()> {
        let object = Program::load(ebpf, program_name(Hook::Egress, true))?.id;
        let swapping = self.object != Some(object);
        let everything = swapping || !self.verified;

        let mut jobs = Vec::new();
        for link in inventory.links.values() {
            let Link { revision, hooked, ethernet, mtu, .. } = *link;
            let xdp = xdp_interfaces.contains(&link.name);
            let members =
                if xdp { inventory.members(link.index).map(|it| it.index).collect() } else { vec![] };
            let desired = DesiredHooks { revision, hooked, ethernet, mtu, xdp, members };
            let applied = self.devices.get(&link.index).filter(|(_, outcome)| !outcome.outdated);
            if everything || applied.is_none_or(|(applied, _)| *applied != desired) {
                jobs.push(Job { link, desired, outcome: Outcome::default() });
            }
        }
        let mut gone: BTreeSet<_> = self.devices.keys().copied().collect();
        if everything {
            gone.extend(
                self.pins
                    .devices()
                    .with_context(|| format!("cannot read {}", self.pins.directory().display()))?,
            );
        }
        gone.retain(|index| !inventory.links.contains_key(index));
        if jobs.is_empty() && gone.is_empty() {
            return Ok(());
        }

        let tcx = self.tcx.map_or_else(tcx::is_supported, Ok).context("cannot query the tc hooks")?;
        self.tcx = Some(tcx);
        let netlink = Netlink::route().context("cannot open a netlink socket")?;
        self.load(ebpf, &jobs, swapping)?;
        (self.object, self.verified) = (Some(object), true);

        let mut batch = Batch { netlink, pins: &self.pins, programs: &self.programs, tcx };
        batch.run(&mut jobs);
        for Job { link, desired, mut outcome } in jobs {
            // A device that vanished meanwhile is no fault, and the next inventory will lack it.
            outcome.vanished = outcome.fault.is_some() && !host::exists(&mut batch.netlink, link.index);
            self.devices.insert(link.index, (desired, outcome));
        }
        for index in gone {
            self.devices.remove(&index);
            let released = HOOKS.into_iter().try_for_each(|hook| self.pins.release(index, hook));
            if let Err(error) = released.and_then(|()| self.pins.set_added_clsact(index, false)) {
                warn!("cannot remove the pins of the deleted device {index}: {error}");
            }
        }
        Ok(())
    }

    /// Loads what `jobs` need. The programs of a new object are taken all or none; a later failure
    /// concerns only the devices that need that program.
    fn load(&mut self, ebpf: &mut Ebpf, jobs: &[Job<'_>], swapping: bool) -> Result<()> {
        let mut fresh = Programs::default();
        let programs = if swapping { &mut fresh } else { &mut self.programs };
        for job in jobs {
            for hook in HOOKS.into_iter().filter(|&hook| job.wants(hook)) {
                if let Err(error) = programs.load(ebpf, hook, job.link.ethernet)
                    && swapping
                    // XDP is optional, unless doing without would take a running program away.
                    && (hook != Hook::Xdp || self.pins.open(job.link.index, hook)?.is_some())
                {
                    return Err(error);
                }
            }
        }
        if swapping {
            self.programs = fresh;
        }
        Ok(())
    }

    fn report(&self, inventory: &Inventory, xdp_interfaces: &[String]) -> Report {
        let mut report = Report::default();
        let outcome = |index| self.devices.get(&index).map(|(_, outcome)| outcome).filter(|it| !it.vanished);
        for link in inventory.links.values() {
            let Some(own) = outcome(link.index) else { continue };
            let name = link.name.escape_debug();
            report.warnings.extend(own.warnings.iter().map(|warning| format!("{name}: {warning}")));
            if let Some(fault) = &own.fault {
                let faults = if link.pod { &mut report.pod_faults } else { &mut report.faults };
                faults.push(format!("cannot serve {name}: {fault}"));
            } else if link.hooked != Hooked::No {
                let has_foreign = |index| outcome(index).is_some_and(|it| it.attached.foreign);
                // XDP would go around the filters and qdiscs of a bond's members, through which tc sends.
                let on_member = own.attached.xdp
                    && inventory.members(link.index).any(|member| member.shaped || has_foreign(member.index));
                let foreign = own.attached.foreign || link.bridge.is_some_and(has_foreign) || on_member;
                report.devices.insert(link.index, Attached { foreign, ..own.attached });
            }
        }
        for name in
            xdp_interfaces.iter().filter(|&name| !inventory.links.values().any(|link| link.name == *name))
        {
            report.warnings.push(format!(
                "{}: listed in --xdp-interfaces, but there is no such device",
                name.escape_debug()
            ));
        }
        report
    }
}
