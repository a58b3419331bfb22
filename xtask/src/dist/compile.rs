//! Statically linked builds of the programs, for this machine or another architecture.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use super::architecture::Architecture;
use crate::process::{self, Run};
use crate::setup::{self, Package};
use crate::workspace;

/// Builds programs that run on any distribution, and in an image with nothing else.
pub(super) fn static_programs(names: &[&str], architecture: Architecture) -> Result<Vec<PathBuf>> {
    setup::bpf_toolchain()?;
    let is_native = architecture == Architecture::native()?;
    let cross = if is_native { None } else { Some(Cross::prepare(architecture)?) };
    let build = |name: &&str| {
        let mut cargo = workspace::cargo();
        cargo.args(["rustc", "--locked", "--release", "--package=lb-userspace", "--bin", name]);
        let mut folder = workspace::target();
        if let Some(cross) = &cross {
            cross.configure(&mut cargo);
            folder.push(cross.target);
        }
        // Only the last step gets the flag, so every library is shared with `cargo build --release`.
        cargo.args(["--", "-Ctarget-feature=+crt-static"]).run()?;
        let program = folder.join("release").join(name);
        check_resolver(&fs::read(&program)?)?;
        Ok(program)
    };
    names.iter().map(build).collect()
}

/// Before 2.34, a static glibc loads its DNS client from a shared library, and the image has none.
/// The agent could then not resolve an API server's name.
fn check_resolver(program: &[u8]) -> Result<()> {
    let has_symbol = |name: &[u8]| program.windows(name.len()).any(|bytes| bytes == name);
    // glibc's link warnings end in the function's name, and stay in a program that does not call it.
    ensure!(
        !has_symbol(b"\0getaddrinfo\0") || has_symbol(b"_nss_dns_gethostbyname4_r\0"),
        "the static program cannot resolve host names: build it with glibc 2.34 or later, as in Debian 12"
    );
    Ok(())
}

/// The toolchain for another architecture.
struct Cross {
    target: &'static str,
    linker: &'static str,
}

impl Cross {
    /// Installs what is missing.
    fn prepare(architecture: Architecture) -> Result<Self> {
        let (target, package, linker) = match architecture {
            Architecture::Amd64 => {
                ("x86_64-unknown-linux-gnu", "crossbuild-essential-amd64", "x86_64-linux-gnu-gcc")
            }
            Architecture::Arm64 => {
                ("aarch64-unknown-linux-gnu", "crossbuild-essential-arm64", "aarch64-linux-gnu-gcc")
            }
        };
        setup::packages(&[Package::new(package, linker)])?;
        let ask = |program: &str, arguments: &[&str]| {
            process::command(program).current_dir(workspace::root()).args(arguments).read()
        };
        if !Path::new(ask("rustc", &["--print=target-libdir", "--target", target])?.trim()).is_dir() {
            setup::announce(format_args!("the Rust target {target} with rustup"));
            ask("rustup", &["target", "add", target])?;
        }
        Ok(Self { target, linker })
    }

    fn configure(&self, cargo: &mut Command) {
        let Self { target, linker } = self;
        cargo.args(["--target", target]).arg(format!("--config=target.{target}.linker=\"{linker}\""));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_program_that_looks_names_up_must_hold_the_dns_client() {
        assert!(check_resolver(b"\0main\0getaddrinfo.o\0").is_ok(), "a file's name is no function");
        assert!(check_resolver(b"\0.gnu.warning.getaddrinfo\0").is_ok(), "nor is a section's");
        assert!(check_resolver(b"\0getaddrinfo\0_nss_dns_gethostbyname4_r\0").is_ok());
        assert!(check_resolver(b"\0getaddrinfo\0").is_err());
    }
}
