//! The sysctls that the agent sets, and those that it only checks.

use std::{fs, io, ops::RangeInclusive, path::Path, time::Duration};

use anyhow::{Context, Result};
use tracing::{debug, info, warn};

use super::{conntrack, netlink::Netlink, own_device, undo::Undo};
use crate::model::Family;

const MAX: &str = "nf_conntrack_max";
const COUNT: &str = "nf_conntrack_count";
const BUCKETS: &str = "nf_conntrack_buckets";
const ESTABLISHED: &str = "nf_conntrack_tcp_timeout_established";
const CLOSE_WAIT: &str = "nf_conntrack_tcp_timeout_close_wait";
const CLOSE: &str = "nf_conntrack_tcp_timeout_close";
const MAX_RETRANS: &str = "nf_conntrack_tcp_timeout_max_retrans";
const UNACKNOWLEDGED: &str = "nf_conntrack_tcp_timeout_unacknowledged";
const BE_LIBERAL: &str = "nf_conntrack_tcp_be_liberal";
const IGNORE_INVALID_RST: &str = "nf_conntrack_tcp_ignore_invalid_rst";
const UDP: &str = "nf_conntrack_udp_timeout";
const UDP_STREAM: &str = "nf_conntrack_udp_timeout_stream";
const CONNTRACK: &str = "/proc/sys/net/netfilter";

/// Conntrack sees only a few packets of a connection on the fast path, and must accept their jumps in sequence.
/// Even when liberal, it would take a reset for an old one once it has missed 2 GiB.
const FAST_PATH_SWITCHES: [&str; 2] = [BE_LIBERAL, IGNORE_INVALID_RST];

/// The settings to keep. `None`, zero and `false` all mean "leave alone".
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Wanted {
    /// The least size of the table. A larger one is never shrunk.
    pub conntrack_max: Option<u64>,
    /// How long an idle TCP connection is remembered.
    pub tcp_established: Option<Duration>,
    /// The same for one in `CLOSE_WAIT`.
    pub tcp_close_wait: Option<Duration>,
    /// The same for an unanswered UDP flow.
    pub udp: Option<Duration>,
    /// The same for an answered one.
    pub udp_stream: Option<Duration>,
    /// Whether the operator asks that packets outside the TCP window count as valid.
    pub tcp_be_liberal: bool,
    /// Whether to prepare conntrack for missing the middle of connections.
    pub fast_path: bool,
    /// Whether to turn IPv4 forwarding on.
    pub ip_forward: bool,
}

/// How far [`apply`] got.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Applied {
    /// Why the fast path must stay off, if it was wanted and must.
    pub fast_path: Result<(), String>,
    /// Each other setting that could not be honoured.
    pub warnings: Vec<String>,
}

/// The timeouts that conntrack has on this node, in seconds.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Timeouts {
    pub established: u32,
    pub close_wait: u32,
    /// After a reset.
    pub close: u32,
    /// While data awaits its acknowledgement.
    pub unacknowledged: u32,
    /// After retransmissions, or while a window is zero.
    pub max_retrans: u32,
    pub udp: u32,
    pub udp_stream: u32,
}

/// How full conntrack's table is.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ConntrackUse {
    pub entries: u64,
    /// Zero is no limit.
    pub limit: u64,
}

/// `None` while conntrack is not loaded.
pub(crate) fn conntrack_timeouts() -> Option<Timeouts> {
    let get = |name| Conntrack(Path::new(CONNTRACK)).get(name).ok()?.try_into().ok();
    Some(Timeouts {
        established: get(ESTABLISHED)?,
        close_wait: get(CLOSE_WAIT)?,
        close: get(CLOSE)?,
        unacknowledged: get(UNACKNOWLEDGED)?,
        max_retrans: get(MAX_RETRANS)?,
        udp: get(UDP)?,
        udp_stream: get(UDP_STREAM)?,
    })
}

/// `None` while conntrack is not loaded.
pub(crate) fn conntrack_use() -> Option<ConntrackUse> {
    let get = |name| Conntrack(Path::new(CONNTRACK)).get(name).ok();
    Some(ConntrackUse { entries: get(COUNT)?, limit: get(MAX)? })
}

/// Sets whatever differs from `wanted`, and logs each write.
///
/// The old values of the fast path's sysctls are noted on the agent's device, which is created for
/// that if need be.
pub fn apply(wanted: &Wanted) -> Applied {
    let conntrack = Conntrack(Path::new(CONNTRACK));
    if !conntrack.is_loaded() && *wanted != Wanted::default() {
        load_conntrack();
    }
    let before = Netlink::route().and_then(|mut netlink| Undo::load(&mut netlink)).unwrap_or_default();
    let mut undo = before.clone();
    let mut applied = conntrack.apply(wanted, &mut undo);
    if wanted.ip_forward {
        applied.warnings.extend(enable_forwarding().err());
    }
    if undo != before {
        let saved = Netlink::route().map_err(Into::into).and_then(|mut netlink| undo.save(&mut netlink));
        if let Err(error) = saved {
            applied.warnings.push(format!(
                "--cleanup will not be able to restore the sysctls that were \
                     changed for the fast path: {error:#}"
            ));
        }
    }
    applied
}

fn enable_forwarding() -> Result<(), String> {
    if read_net("ipv4.ip_forward") == Some(0) {
        fs::write("/proc/sys/net/ipv4/ip_forward", "1").map_err(|error| {
            format!("cannot change net.ipv4.ip_forward from 0 to 1: {error}; set it on the node")
        })?;
        info!("set sysctl net.ipv4.ip_forward to 1 (was 0)");
    }
    Ok(())
}

/// Puts back the sysctls that were set for the fast path alone, unless someone has set them since.
pub(super) fn restore(undo: &Undo) {
    let conntrack = Conntrack(Path::new(CONNTRACK));
    for name in [BE_LIBERAL, UNACKNOWLEDGED, IGNORE_INVALID_RST] {
        if let Err(problem) = conntrack.restore(name, undo) {
            warn!("{problem}");
        }
    }
}

/// Has the kernel load conntrack, so that the settings are in place before the CNI adds its first rule.
fn load_conntrack() {
    if let Err(error) = conntrack::Conntrack::connect().and_then(|mut it| it.ping()) {
        debug!("cannot load conntrack: {error:#}");
    }
}

/// The directory of conntrack's sysctls.
struct Conntrack<'a>(&'a Path);

impl Conntrack<'_> {
    fn is_loaded(&self) -> bool {
        self.0.join(BE_LIBERAL).exists()
    }

    fn apply(&self, wanted: &Wanted, undo: &mut Undo) -> Applied {
        let timeouts = [
            (ESTABLISHED, wanted.tcp_established),
            (CLOSE_WAIT, wanted.tcp_close_wait),
            (UDP, wanted.udp),
            (UDP_STREAM, wanted.udp_stream),
        ];
        let exact =
            (timeouts.into_iter().map(|(name, timeout)| (name, timeout.map_or(0, |it| it.as_secs()))))
                .chain([(BE_LIBERAL, wanted.tcp_be_liberal.into())])
                .filter(|&(_, value)| value > 0);
        let max = wanted.conntrack_max.filter(|&max| max > 0);

        if !self.is_loaded() {
            let pending = max.is_some() || exact.count() > 0;
            let warning = "conntrack is not loaded: its sysctls will be set once it is";
            // Nothing is tracked, so the fast path has nothing to confuse.
            return Applied {
                fast_path: Ok(()),
                warnings: pending.then(|| warning.into()).into_iter().collect(),
            };
        }
        let mut warnings: Vec<_> = exact.filter_map(|(name, value)| self.set(name, value).err()).collect();
        warnings.extend(max.and_then(|max| self.grow(max).err()));
        // The agent of layout 1 raised this one for the whole node.
        match self.restore(UNACKNOWLEDGED, undo) {
            Ok(()) => undo.forget(UNACKNOWLEDGED),
            Err(problem) => warnings.push(problem),
        }
        if wanted.tcp_be_liberal {
            undo.forget(BE_LIBERAL);
        }
        Applied { fast_path: if wanted.fast_path { self.prepare_fast_path(undo) } else { Ok(()) }, warnings }
    }

    fn grow(&self, max: u64) -> Result<(), String> {
        // To the kernel a maximum of zero is no limit.
        if self.get(MAX)? != 0 {
            self.raise(MAX, max)?;
        }
        self.raise(BUCKETS, max / 4).map(drop)
    }

    fn prepare_fast_path(&self, undo: &mut Undo) -> Result<(), String> {
        for name in FAST_PATH_SWITCHES {
            if let Some(old) = self.raise(name, 1)? {
                undo.note(name, old, 1);
            }
        }
        Ok(())
    }

    /// Puts back the value that `undo` has noted, unless someone has set the sysctl since.
    fn restore(&self, name: &str, undo: &Undo) -> Result<(), String> {
        match self.get(name).ok().and_then(|now| undo.before(name, now)) {
            Some(old) => self.set(name, old),
            None => Ok(()),
        }
    }

    fn get(&self, name: &str) -> Result<u64, String> {
        read_number(&self.0.join(name)).map_err(|error| format!("cannot read net.netfilter.{name}: {error}"))
    }

    fn set(&self, name: &str, value: u64) -> Result<(), String> {
        let old = self.get(name)?;
        if old != value {
            fs::write(self.0.join(name), value.to_string()).map_err(|error| {
                format!(
                    "cannot change net.netfilter.{name} from {old} to {value}: {error}; set it on the node"
                )
            })?;
            info!("set sysctl net.netfilter.{name} to {value} (was {old})");
        }
        Ok(())
    }

    /// Returns the old value if it was too low.
    fn raise(&self, name: &str, least: u64) -> Result<Option<u64>, String> {
        let old = self.get(name)?;
        (old < least).then(|| self.set(name, least).map(|()| old)).transpose()
    }
}

fn read_number(path: &Path) -> io::Result<u64> {
    fs::read_to_string(path)?.trim().parse().map_err(io::Error::other)
}

fn read_net(name: &str) -> Option<u64> {
    read_number(&Path::new("/proc/sys/net").join(name.replace('.', "/"))).ok()
}

/// Names each sysctl whose value breaks the Services of `family`, with the remedy.
pub fn faults(family: Family) -> Vec<String> {
    // The first switch also sets the second. To routing, the node's own packets come in by `lo`.
    let forwarding = match family {
        Family::V4 => ["ipv4.ip_forward", "ipv4.conf.lo.forwarding"],
        Family::V6 => ["ipv6.conf.all.forwarding", "ipv6.conf.lo.forwarding"],
    };
    let off = forwarding.into_iter().find(|name| read_net(name) == Some(0));
    let mut faults = Vec::from_iter(
        off.map(|name| format!("net.{name} is 0, so packets cannot be routed to backends: set it to 1")),
    );
    if family == Family::V6 {
        match read_net(&format!("ipv6.conf.{}.disable_ipv6", own_device::NAME)) {
            None if read_net("ipv6.conf.all.forwarding").is_none() => {
                faults.push("the kernel has no IPv6: boot it without ipv6.disable=1".into());
            }
            Some(1..) => faults.push(format!(
                "net.ipv6.conf.{}.disable_ipv6 is 1, so the node cannot use IPv6 Services: set it to 0",
                own_device::NAME
            )),
            _ => {}
        }
    }
    faults
}

/// The sysctls that are too low for the fast path, each as `NAME=VALUE` with the least that will do.
pub fn unmet_for_fast_path() -> Vec<String> {
    let conntrack = Conntrack(Path::new(CONNTRACK));
    let unmet = FAST_PATH_SWITCHES.into_iter().filter(|name| conntrack.get(name) == Ok(0));
    unmet.map(|name| format!("net.netfilter.{name}=1")).collect()
}

/// A device's name may hold dots, so it cannot go through [`read_net`].
pub(super) fn arp_ignore(device: &str) -> Option<u64> {
    read_number(&Path::new("/proc/sys/net/ipv4/conf").join(device).join("arp_ignore")).ok()
}

/// The ports that the kernel gives to sockets that bind none, in both families.
pub fn local_port_range() -> Result<RangeInclusive<u16>> {
    let text = fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range")
        .context("cannot read net.ipv4.ip_local_port_range")?;
    let mut ports = text.split_whitespace().map(|port| port.parse().ok());
    let range = ports.next().flatten().zip(ports.next().flatten()).map(|(low, high)| low..=high);
    range.with_context(|| format!("net.ipv4.ip_local_port_range is {text:?}, not two ports"))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The table's size is the whole machine's, so a folder stands in for the kernel.
    fn grown(max: u64, buckets: u64, wanted: u64) -> [u64; 2] {
        let folder = tempfile::tempdir().unwrap();
        for (name, value) in [(MAX, max), (BUCKETS, buckets), (BE_LIBERAL, 0)] {
            fs::write(folder.path().join(name), format!("{value}\n")).unwrap();
        }
        let conntrack = Conntrack(folder.path());
        let wanted = Wanted { conntrack_max: Some(wanted), ..Wanted::default() };
        assert_eq!(conntrack.apply(&wanted, &mut Undo::default()).warnings, [""; 0]);
        [MAX, BUCKETS].map(|name| conntrack.get(name).unwrap())
    }

    #[test]
    fn the_table_grows_and_never_shrinks() {
        assert_eq!(grown(1_000, 100, 4_000), [4_000, 1_000]);
        assert_eq!(grown(8_000, 8_000, 4_000), [8_000, 8_000]);
        assert_eq!(grown(0, 8_000, 4_000), [0, 8_000]);
        assert_eq!(grown(1_000, 100, 0), [1_000, 100]);
    }

    #[test]
    fn without_conntrack_the_fast_path_may_run() {
        let folder = tempfile::tempdir().unwrap();
        let wanted = Wanted { conntrack_max: Some(4_000), fast_path: true, ..Wanted::default() };
        let applied = Conntrack(folder.path()).apply(&wanted, &mut Undo::default());
        assert_eq!((applied.fast_path, applied.warnings.len()), (Ok(()), 1));
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
    }
}
