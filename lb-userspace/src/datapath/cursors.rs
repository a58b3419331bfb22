//! The `cursors` map, which holds the positions that the datapath and the agent share.

use std::io;

use anyhow::{Context, Result};
use lb_common::eviction::Cursor;

use super::{map::Map, maps::Maps};

pub(crate) struct Cursors(Map<u32, u64>);

impl Cursors {
    pub fn of(maps: &Maps) -> Result<Self> {
        maps.cursors.clone().map(Self).context("the BPF map `cursors` is missing")
    }

    pub fn get(&self, cursor: Cursor) -> io::Result<u64> {
        Ok(self.0.get(&(cursor as u32))?.unwrap_or_default())
    }

    pub fn set(&self, cursor: Cursor, value: u64) -> io::Result<()> {
        self.0.put(&(cursor as u32), &value)
    }
}
