//! Loading the datapath's entry points.

use std::os::fd::{AsFd, BorrowedFd};

use anyhow::{Context, Result, anyhow, bail};
use aya::{
    Ebpf,
    programs::{self, ProgramError, ProgramFd},
};
use tracing::debug;

/// The BPF object.
pub static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/datapath.o"));

/// What to tell a user whose kernel refuses a map or a program.
pub(crate) const NEEDS: &str = "viplane needs Linux 6.1 or later: `lbctl doctor` lists any missing features";

/// A program that the verifier has accepted.
pub(crate) struct Program {
    pub name: &'static str,
    pub id: u32,
    fd: ProgramFd,
}

impl Program {
    /// Loads the program unless it is loaded already.
    pub fn load(ebpf: &mut Ebpf, name: &'static str) -> Result<Self> {
        let program =
            ebpf.program_mut(name).with_context(|| format!("the BPF object has no program {name}"))?;
        let loaded = match program {
            programs::Program::SchedClassifier(program) => program.load(),
            programs::Program::Xdp(program) => program.load(),
            _ => bail!("{name} is neither a tc nor an XDP program"),
        };
        match loaded {
            Ok(()) | Err(ProgramError::AlreadyLoaded) => {}
            Err(error) => return Err(explain(name, error)),
        }
        Ok(Self { name, id: program.info()?.id(), fd: program.fd()?.try_clone()? })
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// Cuts a verifier log, which can run to megabytes, down to its conclusion.
fn explain(name: &str, error: ProgramError) -> anyhow::Error {
    let ProgramError::LoadError { io_error, verifier_log } = error else {
        return anyhow!(error).context(format!("cannot load {name}"));
    };
    let log = verifier_log.to_string();
    debug!("the verifier's log for {name}:\n{log}");
    let mut last: Vec<_> = log.lines().rev().filter(|line| !line.trim().is_empty()).take(6).collect();
    last.reverse();
    match io_error.raw_os_error() {
        Some(libc::EPERM) if last.is_empty() => {
            anyhow!("cannot load {name}: run as root, or with CAP_BPF, CAP_PERFMON and CAP_NET_ADMIN")
        }
        _ => anyhow!("the kernel rejected {name} ({NEEDS}): {io_error}: {}", last.join("; ")),
    }
}
