//! Attaching through TCX links, on Linux 6.6 and later.

use std::{io, os::fd::AsFd, thread, time::Duration};

use anyhow::{Context, Result, bail};
use tracing::info;

use super::{
    hook::PROGRAM_PREFIX,
    pins::Pins,
    sys::{self, BpfLink, Chained},
};
use crate::{
    datapath::Program,
    host::{Link, tc::Direction},
};

/// Whether the kernel has TCX. It is asked, since distributions backport.
pub fn is_supported() -> io::Result<bool> {
    match sys::tcx_chain(lb_common::LOOPBACK_IFINDEX, Direction::Ingress) {
        Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {
            info!(
                "this kernel has no TCX, so programs are attached through clsact qdiscs. Pods with \
                 kubernetes.io/egress-bandwidth will fail to start or be unable to use Services"
            );
            Ok(false)
        }
        answer => answer.map(|_| true),
    }
}

/// Makes `program` the first on a hook, and the only one of ours.
pub(super) fn attach(pins: &Pins, device: &Link, direction: Direction, program: &Program) -> Result<()> {
    let (index, hook) = (device.index, direction.into());
    pins.release_successor(index, hook)?;
    let pinned = pins.open(index, hook)?;
    let info = pinned.as_ref().map(BpfLink::info).transpose()?;

    let mut chain = sys::tcx_chain(index, direction)?;
    let is_pinned = |entry: &Chained| info.is_some_and(|info| info.id == entry.link);
    // A link whose pin was deleted lingers for a while, or for as long as someone holds it open.
    let is_leftover = |entry: &mut Chained| {
        !is_pinned(entry) && entry.link != 0 && sys::program_is_named(entry.program, PROGRAM_PREFIX)
    };
    for leftover in chain.extract_if(.., is_leftover) {
        match BpfLink::by_id(leftover.link) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                await_release(index, direction, leftover.link)?
            }
            link => link?.detach()?,
        }
    }

    // Only the chain tells whether a link is on this device: its index may be another namespace's.
    match (pinned, chain.iter().position(is_pinned)) {
        (Some(_), Some(0)) if chain[0].program == program.id => Ok(()),
        (Some(link), Some(0)) => Ok(link.update(program.fd())?),
        (Some(link), Some(_)) => move_to_front(pins, device, direction, &link, program),
        _ => {
            pins.release(index, hook)?;
            let link = BpfLink::tcx_first(program.fd(), index, direction)?;
            pins.keep(index, hook, &link)
                .with_context(|| format!("cannot pin in {}", pins.directory().display()))
        }
    }
}

/// A link that nobody holds can no longer be opened, yet stays on its hook until a kernel worker runs.
fn await_release(index: u32, direction: Direction, link: u32) -> Result<()> {
    for _ in 0..500 {
        if sys::tcx_chain(index, direction)?.iter().all(|entry| entry.link != link) {
            return Ok(());
        }
        thread::sleep(Duration::from_millis(2));
    }
    bail!("the kernel has not yet released the unpinned link {link}")
}

/// A link cannot be moved, and attaching or detaching one takes milliseconds. Swapping a program
/// takes microseconds, so placeholders hold both places while ours jumps from one to the other.
/// It takes two of them: a hook refuses to hold one program twice.
fn move_to_front(
    pins: &Pins,
    device: &Link,
    direction: Direction,
    old: &BpfLink,
    program: &Program,
) -> Result<()> {
    let (index, hook) = (device.index, direction.into());
    let (front, back) = (sys::placeholder()?, sys::placeholder()?);
    let new = BpfLink::tcx_first(front.as_fd(), index, direction)?;
    pins.keep_successor(index, hook, &new)?;
    old.update(back.as_fd())?;
    new.update(program.fd())?;
    pins.promote_successor(index, hook)?;
    info!("moved ahead of another program at the {hook} hook of {}", device.name.escape_debug());
    Ok(old.detach()?)
}

/// The programs that were on one TCX hook when it was last looked at.
pub(super) struct Observed {
    direction: Direction,
    chain: Vec<Chained>,
    /// The ID of our link, if there is one.
    ours: Option<u32>,
}

impl Observed {
    pub fn read(pins: &Pins, index: u32, direction: Direction) -> Result<Self> {
        let ours = pins.open(index, direction.into())?.map(|link| link.info()).transpose()?;
        Ok(Self { direction, chain: sys::tcx_chain(index, direction)?, ours: ours.map(|info| info.id) })
    }

    /// Whether the hook had a program that is not ours.
    pub fn has_foreign(&self) -> bool {
        self.chain.iter().any(|entry| Some(entry.link) != self.ours)
    }

    /// Whether someone had got ahead of our program already, in the moment after it was attached.
    pub fn is_overtaken(&self) -> bool {
        self.chain.iter().skip(1).any(|entry| Some(entry.link) == self.ours)
    }

    /// Whether the hook of the device `index` has other programs by now. It takes one system call.
    pub fn has_changed(&self, index: u32) -> bool {
        // An error means that the device has gone, which is announced.
        sys::tcx_chain(index, self.direction).is_ok_and(|chain| chain != self.chain)
    }
}
