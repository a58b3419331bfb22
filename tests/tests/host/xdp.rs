//! XDP programs.

use anyhow::Result;
use aya::programs::{Xdp, XdpMode};
use lb_userspace::hooks::Hook;

use crate::{
    attaching::expect_arrival,
    machine::{all_faults, new_hooks, on_machine},
    object::{Body, object},
};

tests![
    follows_the_list_across_restarts,
    tc_carries_on_where_it_cannot_attach.in_vm(),
    a_veth_is_a_target_only_if_its_far_end_receives.in_vm(),
];

const DROPS: &[(&str, Body)] = &[("vip_xdp", Body::Drop)];

fn follows_the_list_across_restarts() -> Result<()> {
    on_machine(|m| {
        m.uplink()?;
        let index = m.link("eth0")?.index;
        for (exceptions, list, arrives) in [
            (DROPS, &["eth0"][..], false),
            (&[], &["eth0"], true),
            (DROPS, &["eth0"], false),
            (DROPS, &[], true),
        ] {
            let report = m.reconcile(&mut new_hooks(), &mut object(exceptions)?, list)?;
            assert_eq!(report.devices[&index].xdp, !list.is_empty());
            assert_eq!(m.hooks_of("eth0")?.contains(&Hook::Xdp), !list.is_empty());
            expect_arrival(m, arrives)?;
        }
        Ok(())
    })
}

fn tc_carries_on_where_it_cannot_attach() -> Result<()> {
    on_machine(|m| {
        m.uplink()?;
        m.node.ip("link add overlay type vxlan id 1 dstport 8472")?;
        for (exceptions, name, cause) in [
            (&[][..], "overlay", "does not support native XDP"),
            (&[], "absent", "no such device"),
            (&[("vip_xdp", Body::Invalid)], "eth0", "rejected vip_xdp"),
        ] {
            let report = m.reconcile(&mut new_hooks(), &mut object(exceptions)?, &[name])?;
            assert!(
                matches!(&*report.warnings, [only] if only.starts_with(name) && only.contains(cause)),
                "{report:?}"
            );
            assert!(all_faults(&report).is_empty() && report.devices.values().all(|device| !device.xdp));
            assert_eq!(m.hooks_of("overlay")?, [Hook::Ingress, Hook::Egress]);
        }
        Ok(())
    })
}

fn a_veth_is_a_target_only_if_its_far_end_receives() -> Result<()> {
    on_machine(|m| {
        let (mut hooks, mut ebpf) = (new_hooks(), object(&[])?);
        m.uplink()?;
        let index = m.link("eth0")?.index;
        assert!(!m.reconcile(&mut hooks, &mut ebpf, &["eth0"])?.devices[&index].xdp_target);

        let mut theirs = object(&[])?;
        let program: &mut Xdp = theirs.program_mut("vip_xdp").expect("in every object").try_into()?;
        program.load()?;
        m.far.run(|| program.attach("eth0", XdpMode::Driver))?;
        hooks.verify();
        assert!(m.reconcile(&mut hooks, &mut ebpf, &["eth0"])?.devices[&index].xdp_target);
        Ok(())
    })
}
