//! Attaching as filters of a `clsact` qdisc, on kernels without TCX.
//!
//! A filter holds its program, so nothing needs a pin. Ours are known by their label.

use std::os::fd::AsFd;

use anyhow::{Result, bail};
use tracing::info;

use super::{hook::DIRECTIONS, pins::Pins, sys};
use crate::{
    datapath::Program,
    host::{
        Link, Netlink, NetlinkError,
        tc::{self, Direction, Filter, Slot},
    },
};

const LABEL: &str = "viplane:";
/// A filter that has to move takes the other of these.
const HANDLES: [u32; 2] = [0x7670, 0x7671];

/// The program of a filter, if the filter is ours.
pub(super) fn our_program(filter: &Filter) -> Option<u32> {
    filter.program.as_ref().filter(|(label, _)| label.starts_with(LABEL)).map(|&(_, id)| id)
}

/// Gives the device a `clsact` qdisc unless it has one.
pub(super) fn prepare(netlink: &mut Netlink, pins: &Pins, device: &Link) -> Result<()> {
    let index = device.index;
    if !device.clsact && tc::add_clsact(netlink, index)? {
        return Ok(pins.set_added_clsact(index, true)?);
    }
    if !device.clsact
        && tc::qdiscs(netlink)?.iter().any(|qdisc| qdisc.index == index && qdisc.kind == "ingress")
    {
        pins.set_added_clsact(index, false)?;
        bail!(
            "it has an `ingress` qdisc, which the CNI bandwidth plugin adds for \
             kubernetes.io/egress-bandwidth. Before Linux 6.6, viplane cannot attach to such \
             a device: remove the limit or use a newer kernel"
        );
    }
    Ok(())
}

/// Makes `program` the only one of ours on a hook, as early as it can be. Says whether it is first.
pub(super) fn attach(
    netlink: &mut Netlink,
    device: &Link,
    direction: Direction,
    program: &Program,
) -> Result<bool> {
    let mut filters = tc::filters(netlink, device.index, direction)?;
    filters.retain(|filter| filter.in_first_chain);
    let taken = |priority| filters.iter().any(|it| it.slot.priority == priority && !it.shares_priority);
    let priority = (1..u16::MAX).find(|&priority| !taken(priority)).unwrap_or(u16::MAX);
    let best_placed = filters.iter().find(|filter| filter.slot.priority >= priority);
    let ours: Vec<_> = filters.iter().filter(|it| our_program(it).is_some()).map(|it| it.slot).collect();

    let label = format!("{LABEL}{}", program.name);
    let mut set = |slot, fd| tc::set_filter(netlink, device.index, direction, slot, &label, fd);
    let placeholder;
    let slot = match best_placed.and_then(|filter| Some((filter.slot, our_program(filter)?))) {
        Some((slot, id)) if slot.priority == priority => {
            if id != program.id {
                set(slot, program.fd())?;
            }
            slot
        }
        _ => {
            let slots = HANDLES.map(|handle| Slot { priority, handle });
            let slot = if ours.contains(&slots[0]) { slots[1] } else { slots[0] };
            // No packet may meet the program twice, so the old filter is emptied first.
            if !ours.is_empty() {
                placeholder = sys::placeholder()?;
                ours.iter().try_for_each(|&old| set(old, placeholder.as_fd()))?;
                info!("moving viplane's tc filter ahead of another filter on {}", device.name.escape_debug());
            }
            set(slot, program.fd())?;
            slot
        }
    };
    for old in ours.into_iter().filter(|&old| old != slot) {
        tc::delete_filter(netlink, device.index, direction, old)?;
    }
    Ok(priority == 1)
}

pub(super) fn detach(netlink: &mut Netlink, index: u32, direction: Direction) -> Result<(), NetlinkError> {
    for filter in
        tc::filters(netlink, index, direction)?.iter().filter(|filter| our_program(filter).is_some())
    {
        tc::delete_filter(netlink, index, direction, filter.slot)?;
    }
    Ok(())
}

/// Removes the device's qdisc if we added it and nobody uses it.
pub(super) fn tidy(netlink: &mut Netlink, pins: &Pins, index: u32) -> Result<()> {
    if pins.added_clsact(index) && is_empty(netlink, index)? {
        tc::delete_clsact(netlink, index)?;
    }
    Ok(pins.set_added_clsact(index, false)?)
}

fn is_empty(netlink: &mut Netlink, index: u32) -> Result<bool, NetlinkError> {
    DIRECTIONS
        .into_iter()
        .try_fold(true, |empty, way| Ok(empty && tc::filters(netlink, index, way)?.is_empty()))
}

/// Whether the hook has a filter that is not ours, on a `clsact` or an `ingress` qdisc.
pub(super) fn has_foreign(
    netlink: &mut Netlink,
    index: u32,
    direction: Direction,
) -> Result<bool, NetlinkError> {
    Ok(tc::filters(netlink, index, direction)?.iter().any(|filter| our_program(filter).is_none()))
}
