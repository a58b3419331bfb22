//! Putting this build's programs in place of whatever runs, with no packet lost.
//!
//! The flow table is replaced when it is too small, or has the shorter entries of layout 1. That goes in steps,
//! each of which can be told from what is pinned:
//!
//! | `next_flows` | `NEW_FLOW_TABLE` | Next |
//! | --- | --- | --- |
//! | absent, in layout 1 | clear | attach programs that use its short entries, and declare layout 2 |
//! | pinned | either | attach programs that use both tables, set the flag, move the entries, rename |
//! | absent | set | attach programs that use one table, and clear the flag |

use std::{fs, thread, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use lb_common::{LAYOUT_VERSION, Status, control::Target, maps};
use tracing::info;

use super::devices::{Borrowed, Devices};
use crate::datapath::{Datapath, Maps, Options, Pins, Sizes, sys};

/// Long enough for any packet that read the old settings to be done.
const PACKET_TIME: Duration = Duration::from_millis(50);
const MOST_PASSES: usize = 100;

/// How the programs are loaded.
pub(super) struct Loader {
    pub pins: Pins,
    pub sizes: Sizes,
    pub debug: bool,
}

impl Loader {
    /// Loads the programs without attaching them.
    pub fn load(&self, devices: &Devices<'_>) -> Result<Datapath> {
        // One enlargement must end before the next begins.
        let flows = if devices.new_flow_table { 1 } else { self.sizes.flows };
        let (sizes, programs) = (Sizes { flows, ..self.sizes }, &["vip_ingress", "vip_egress"]);
        Datapath::load(&Options { pins: Some(&self.pins), sizes, debug: self.debug, programs })
    }

    /// Attaches `datapath`, and returns it or what has replaced it once the flow table is large enough.
    pub fn attach(
        &self,
        mut datapath: Datapath,
        devices: &mut Devices<'_>,
        borrowed: Borrowed<'_>,
    ) -> Result<Datapath> {
        loop {
            if !devices.new_flow_table {
                devices.settings.max_flows = self.sizes.flows_that_fit(&datapath.maps).into();
            }
            devices.sync(&mut datapath, borrowed)?;
            ensure!(!devices.report.refused, "{}", devices.report.faults.join("; "));
            datapath.catch_up()?;
            declare_layout(&datapath.maps)?;

            devices.new_flow_table = datapath.maps.next_flows.is_some();
            devices.write_settings(&datapath.maps)?;
            if devices.new_flow_table {
                move_flows(&datapath).context("cannot replace the flow table")?;
                fs::rename(self.pins.map(maps::NEXT_FLOWS), self.pins.map(maps::FLOWS))?;
            } else if self.sizes.fit_flows(&datapath.maps) {
                devices.settings.max_flows = self.sizes.flows.into();
                devices.write_settings(&datapath.maps)?;
                return Ok(datapath);
            }
            datapath = self.load(devices)?;
        }
    }
}

/// From here on an agent of an earlier layout refuses the maps. Until the kernel has accepted this build's
/// programs, it can still take them back.
fn declare_layout(maps: &Maps) -> Result<()> {
    let status = maps.status.get()?;
    if status.layout != LAYOUT_VERSION {
        info!("upgrading the maps from layout {} to {LAYOUT_VERSION}", status.layout);
        maps.status.set(&Status { layout: LAYOUT_VERSION, ..status })?;
    }
    Ok(())
}

fn move_flows(datapath: &Datapath) -> Result<()> {
    let mut moved = 0;
    for _ in 0..MOST_PASSES {
        thread::sleep(PACKET_TIME);
        let mut targets = Vec::new();
        datapath.maps.flows.scan(|&key, entry| targets.push(Target { key, cookie: entry.cookie.into() }))?;
        if targets.is_empty() {
            info!("moved {moved} entries to the new flow table");
            return Ok(());
        }
        let count = datapath.control.relocate(&targets)?;
        if count < targets.len() {
            // The new table may have had no memory for some.
            sys::reclaim_memory();
        }
        moved += count;
    }
    bail!("cannot move all entries out of the old flow table")
}
