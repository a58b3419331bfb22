//! Attaching in a device's driver. Generic XDP is slower than tc, so it is never used.

use anyhow::{Result, anyhow};

use super::{hook::Hook, pins::Pins, sys::BpfLink};
use crate::{
    datapath::Program,
    host::{self, Netlink},
};

/// Makes `program` the device's XDP program, unless someone else's is there.
pub(super) fn attach(netlink: &mut Netlink, pins: &Pins, index: u32, program: &Program) -> Result<()> {
    if let Some(link) = pins.open(index, Hook::Xdp)? {
        let info = link.info()?;
        if info.index == index && host::xdp::native_program(netlink, index)? == Some(info.program) {
            return if info.program == program.id { Ok(()) } else { Ok(link.update(program.fd())?) };
        }
        pins.release(index, Hook::Xdp)?;
    }
    let link = BpfLink::native_xdp(program.fd(), index).map_err(|error| match error.raw_os_error() {
        Some(libc::EOPNOTSUPP) => {
            anyhow!("its driver does not support native XDP, or not with its current settings")
        }
        Some(libc::EBUSY | libc::EEXIST) => anyhow!("another XDP program is already attached to it"),
        Some(libc::ERANGE | libc::EINVAL) => {
            anyhow!(
                "its driver rejected the program, possibly because of the MTU \
                 or the number of queues: {error}"
            )
        }
        _ => error.into(),
    })?;
    Ok(pins.keep(index, Hook::Xdp, &link)?)
}
