//! One round of changes to the hooks of the devices that need any.

use std::{collections::BTreeMap, iter};

use anyhow::{Context, Result, anyhow};
use aya::Ebpf;

use super::{
    attachments, clsact,
    hook::{DIRECTIONS, Hook, program_name},
    pins::Pins,
    state::{Attached, DesiredHooks, Outcome},
    tcx, xdp,
};
use crate::{
    datapath::Program,
    host::{self, Hooked, Link, Netlink, tc::Direction},
};

/// A device to bring in line, and what came of it so far.
pub(super) struct Job<'a> {
    pub link: &'a Link,
    pub desired: DesiredHooks,
    pub outcome: Outcome,
}

impl Job<'_> {
    pub fn wants(&self, hook: Hook) -> bool {
        match hook {
            Hook::Egress => self.desired.hooked != Hooked::No,
            Hook::Ingress => self.desired.hooked == Hooked::Both,
            Hook::Xdp => self.desired.xdp && self.desired.hooked == Hooked::Both && self.desired.ethernet,
        }
    }
}

/// The programs of one BPF object that have been needed so far, or why they did not load.
#[derive(Default)]
pub(super) struct Programs(BTreeMap<&'static str, Result<Program, String>>);

impl Programs {
    pub fn load(&mut self, ebpf: &mut Ebpf, hook: Hook, ethernet: bool) -> Result<&Program> {
        let name = program_name(hook, ethernet);
        self.0.entry(name).or_insert_with(|| Program::load(ebpf, name).map_err(|error| format!("{error:#}")));
        self.get(hook, ethernet)
    }

    fn get(&self, hook: Hook, ethernet: bool) -> Result<&Program> {
        let name = program_name(hook, ethernet);
        let loaded = self.0.get(name).with_context(|| format!("{name} is not loaded"))?;
        loaded.as_ref().map_err(|problem| anyhow!("{problem}"))
    }
}

pub(super) struct Batch<'a> {
    pub netlink: Netlink,
    pub pins: &'a Pins,
    pub programs: &'a Programs,
    pub tcx: bool,
}

impl Batch<'_> {
    /// Goes hook by hook rather than device by device: a request that one device's ingress
    /// translates leaves by another device's egress, which must be ready for it.
    pub fn run(&mut self, jobs: &mut [Job<'_>]) {
        for direction in [Direction::Egress, Direction::Ingress] {
            for job in
                jobs.iter_mut().filter(|job| job.wants(direction.into()) && job.outcome.fault.is_none())
            {
                job.outcome.fault = self.attach(job, direction).err().map(|error| format!("{error:#}"));
            }
        }
        for job in jobs {
            if let Err(error) = self.finish(job) {
                job.outcome.fault.get_or_insert(format!("{error:#}"));
            }
        }
    }

    fn attach(&mut self, job: &mut Job<'_>, direction: Direction) -> Result<()> {
        let hook = direction.into();
        let program = self.programs.get(hook, job.link.ethernet)?;
        if self.tcx {
            return tcx::attach(self.pins, job.link, direction, program).context(hook);
        }
        if direction == Direction::Egress {
            clsact::prepare(&mut self.netlink, self.pins, job.link)?;
        }
        if !clsact::attach(&mut self.netlink, job.link, direction, program).context(hook)? {
            job.outcome.warnings.push(format!(
                "another kind of tc filter has priority 1 at its {hook} hook, and may take packets before \
                 viplane sees them: give that filter a higher priority number"
            ));
        }
        Ok(())
    }

    /// Settles XDP, clears the hooks that are not wanted, and looks who else is there.
    fn finish(&mut self, job: &mut Job<'_>) -> Result<()> {
        let index = job.link.index;
        let mut attached = Attached::default();
        if job.desired.xdp && job.outcome.fault.is_none() {
            match self.attach_xdp(job) {
                Ok(()) => attached.xdp = true,
                Err(error) => {
                    job.outcome.warnings.push(format!("cannot use XDP, falling back to tc: {error:#}"))
                }
            }
        }
        if attached.xdp {
            let mut senders = iter::once(&index).chain(&job.desired.members);
            attached.xdp_target =
                senders.all(|&sender| host::xdp::transmits(&mut self.netlink, sender).unwrap_or(false));
            if !attached.xdp_target {
                let warning = "XDP cannot transmit on this device, so tc is used instead. A veth \
                     needs GRO or XDP enabled on its peer";
                job.outcome.warnings.push(warning.into());
            }
        } else {
            self.pins.release(index, Hook::Xdp)?;
        }
        for hook in [Hook::Ingress, Hook::Egress].into_iter().filter(|&hook| !job.wants(hook)) {
            attachments::detach(&mut self.netlink, self.pins, index, hook)?;
        }
        for direction in DIRECTIONS {
            attached.foreign |= clsact::has_foreign(&mut self.netlink, index, direction)?;
            if self.tcx {
                let observed = tcx::Observed::read(self.pins, index, direction)?;
                attached.foreign |= observed.has_foreign();
                job.outcome.outdated |= observed.is_overtaken() && job.outcome.fault.is_none();
                job.outcome.tcx.push(observed);
            }
        }
        job.outcome.attached = attached;
        Ok(())
    }

    fn attach_xdp(&mut self, job: &Job<'_>) -> Result<()> {
        anyhow::ensure!(
            job.desired.hooked == Hooked::Both,
            "Service traffic is handled on another device, such as its bond or its ports"
        );
        anyhow::ensure!(job.desired.ethernet, "it is not an Ethernet device");
        xdp::attach(&mut self.netlink, self.pins, job.link.index, self.programs.get(Hook::Xdp, true)?)
    }
}
