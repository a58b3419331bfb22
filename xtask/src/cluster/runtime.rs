//! The nodes' container runtime and CoreDNS. They are unpacked into the cache folder, so that no daemon starts.

use std::fs;
use std::path::PathBuf;

use anyhow::{Result, ensure};

use crate::process::{self, Run};
use crate::{setup, workspace};

const PACKAGES: [&str; 4] = ["containerd", "runc", "containernetworking-plugins", "busybox-static"];

/// Returns the folder that holds the files of [`PACKAGES`], and fetches them on first use.
pub fn unpack() -> Result<PathBuf> {
    let _lock = setup::lock_cache()?;
    let folder = workspace::cache().join("container-runtime");
    if folder.exists() {
        return Ok(folder);
    }
    let names = PACKAGES.join(" ");
    ensure!(
        process::find("apt-get").is_some(),
        "the cluster needs apt-get, to download these packages: {names}"
    );
    setup::announce(format_args!("the files of {names} into {}", folder.display()));
    setup::refresh_package_lists()?;
    let scratch = tempfile::tempdir_in(workspace::cache())?;
    process::command("apt-get").current_dir(&scratch).arg("download").args(PACKAGES).read()?;
    let files = scratch.path().join("files");
    for archive in fs::read_dir(&scratch)?.collect::<Result<Vec<_>, _>>()? {
        process::command("dpkg-deb").arg("--extract").arg(archive.path()).arg(&files).run()?;
    }
    fs::rename(files, &folder)?;
    Ok(folder)
}

/// Finds CoreDNS on `PATH`, or fetches it from conda-forge. Debian has no package, so without micromamba there is none.
pub fn coredns() -> Result<Option<PathBuf>> {
    let _lock = setup::lock_cache()?;
    if process::find("coredns").is_none() && process::find("micromamba").is_some() {
        let bin = workspace::cache().join("bin");
        setup::announce(format_args!("coredns from conda-forge into {}", bin.display()));
        let scratch = tempfile::tempdir_in(workspace::cache())?;
        let prefix = scratch.path().join("prefix");
        setup::micromamba(&prefix).args(["--no-deps", "coredns"]).run()?;
        fs::create_dir_all(&bin)?;
        fs::rename(prefix.join("bin/coredns"), bin.join("coredns"))?;
    }
    Ok(process::find("coredns"))
}
