//! What the agent needs before it can do anything.

use std::fs;

use anyhow::{Context, Result, bail, ensure};
use nix::{
    mount::{MsFlags, mount},
    sys::statfs::{BPF_FS_MAGIC, statfs},
};
use tracing::info;

use crate::host::kernel;

const BPFFS: &str = "/sys/fs/bpf";

/// Refuses a kernel on which the datapath cannot work, before anything on the node is changed.
pub(super) fn check_kernel() -> Result<()> {
    match kernel::check().first() {
        Some(unsupported) => bail!("{}: {}", unsupported.cause, unsupported.remedy),
        None => Ok(()),
    }
}

/// Names the capabilities that are missing. The kernel would say only "operation not permitted".
pub(super) fn check_capabilities() -> Result<()> {
    let status = fs::read_to_string("/proc/self/status").context("cannot read /proc/self/status")?;
    let effective =
        status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok());
    let missing = missing_capabilities(effective.context("/proc/self/status lists no capabilities")?);
    ensure!(
        missing.is_empty(),
        "lb-agent lacks {}: run it as root, or grant the missing capabilities",
        missing.join(" and ")
    );
    Ok(())
}

fn missing_capabilities(effective: u64) -> Vec<&'static str> {
    const SYS_ADMIN: u64 = 1 << 21;
    let needs =
        [("CAP_NET_ADMIN", 1 << 12), ("CAP_BPF", 1 << 39 | SYS_ADMIN), ("CAP_PERFMON", 1 << 38 | SYS_ADMIN)];
    needs.into_iter().filter(|(_, any_of)| effective & any_of == 0).map(|(name, _)| name).collect()
}

/// Mounts the BPF file system, unless it is there.
pub(super) fn mount_bpffs() -> Result<()> {
    if statfs(BPFFS).is_ok_and(|found| found.filesystem_type() == BPF_FS_MAGIC) {
        return Ok(());
    }
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
    mount(Some("bpf"), BPFFS, Some("bpf"), flags, Some("mode=0700"))
        .with_context(|| format!("{BPFFS} is not mounted: run `mount -t bpf bpf {BPFFS}` on the node"))?;
    info!("mounted {BPFFS}");
    Ok(())
}
