//! The agent's standing among the node's processes.

use std::{
    fs, io,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixDatagram},
    },
};

use anyhow::{Context, Result, bail};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

pub(super) const LOCK_NAME: &str = "viplane/agent";
const OOM_SCORE: &str = "/proc/self/oom_score_adj";

/// Proof that no other agent runs in this network namespace. It ends when dropped, or with the process.
#[derive(Debug)]
#[must_use = "the lock is released when dropped"]
pub struct Lock {
    _socket: UnixDatagram,
}

/// Claims this network namespace. An abstract socket has just that scope, whatever containers mount.
pub fn lock() -> Result<Lock> {
    match UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(LOCK_NAME)?) {
        Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
            bail!(
                "another lb-agent is running on this node: stop it first (`ss -xap \
                 src @{LOCK_NAME}` shows its process)"
            )
        }
        socket => Ok(Lock { _socket: socket.context("cannot check for another lb-agent")? }),
    }
}

/// Allows as many open files as the hard limit does. Each health-check NodePort takes one for each address.
pub fn raise_file_limit() -> Result<()> {
    getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard))
        .context("cannot raise the limit on open files")
}

/// Sets how readily the kernel kills this process when memory runs out, from -1000 to 1000.
pub fn set_oom_score(score: i32) -> Result<()> {
    if fs::read_to_string(OOM_SCORE).is_ok_and(|current| current.trim().parse() == Ok(score)) {
        return Ok(());
    }
    fs::write(OOM_SCORE, score.to_string())
        .with_context(|| format!("cannot set the OOM score to {score} (lowering it needs CAP_SYS_RESOURCE)"))
}
