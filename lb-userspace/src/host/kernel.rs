//! Kernels on which the datapath would not load, or would load and then corrupt packets.

use std::{fs, path::Path};

const BTF: &str = "/sys/kernel/btf/vmlinux";
/// From this release on, `local_bh_disable` takes no lock on a real-time kernel.
const PREEMPTIBLE_SOFTIRQS: [u32; 2] = [6, 18];

/// Why viplane cannot run on a kernel.
pub(crate) struct Unsupported {
    pub cause: &'static str,
    pub remedy: &'static str,
}

/// What rules the running kernel out.
pub(crate) fn check() -> Vec<Unsupported> {
    let mut found = Vec::new();
    // The verifier needs the kernel's types to check a global function that takes the packet's context.
    if !Path::new(BTF).exists() {
        found.push(Unsupported {
            cause: "the kernel has no BTF type information at /sys/kernel/btf/vmlinux",
            remedy: "use a kernel that is built with CONFIG_DEBUG_INFO_BTF",
        });
    }
    let read = |name| fs::read_to_string(format!("/proc/sys/kernel/{name}")).unwrap_or_default();
    if preempts_tc_programs(&read("osrelease"), &read("version")) {
        found.push(Unsupported {
            cause: "this is a PREEMPT_RT kernel of Linux 6.18 or later, where tc programs can preempt each \
                 other. viplane would mix up the data of different packets",
            remedy: "use a kernel without PREEMPT_RT, or a real-time kernel older than 6.18",
        });
    }
    found
}

/// Whether one program can interrupt another on the same CPU, and so overwrite its per-CPU scratch memory.
fn preempts_tc_programs(release: &str, version: &str) -> bool {
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().unwrap_or(0));
    let release = [numbers.next().unwrap_or(0), numbers.next().unwrap_or(0)];
    version.split_whitespace().any(|word| word == "PREEMPT_RT") && release >= PREEMPTIBLE_SOFTIRQS
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_real_time_kernels_from_6_18_preempt_tc_programs() {
        let real_time = "#1 SMP PREEMPT_RT Debian 6.18.5-1 (2026-01-16)\n";
        let releases = ["6.1.0-59-rt-amd64", "6.12.122+deb12-rt-amd64", "6.18-rt", "7.0.1\n"];
        assert_eq!(releases.map(|it| preempts_tc_programs(it, real_time)), [false, false, true, true]);
        assert!(!preempts_tc_programs("7.3.0", "#1 SMP PREEMPT_DYNAMIC Tue Jan  1 00:00:00 UTC 1980"));
    }
}
