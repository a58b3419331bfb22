//! Whether a backend gets new connections, and why.

use std::io;

use anstyle::Style;
use lb_common::{BackendState, BackendStatus, Frontend, Ramp, Usage, UsageKey};
use serde::Serialize;

use super::{
    output::{BAD, PLAIN, WARNING},
    units,
};
use crate::datapath::{Condition, Maps};

/// One of the two causes of an ejection.
pub const REFUSES: &str = "it refuses connections";

#[derive(Serialize)]
pub struct Standing {
    /// The name of a [`BackendState`], or else `ejected` or `slow_start`.
    pub state: &'static str,
    /// `None` if it is simply serving.
    pub why: Option<String>,
    /// During a slow start, how much of its share it gets.
    pub share_percent: Option<u32>,
    /// When its connections will be reset.
    pub closes_in_seconds: Option<u64>,
}

impl Standing {
    /// That of a backend with this `usage`, which may be a member of one of the frontend's sets.
    pub fn read(
        maps: &Maps,
        frontend: &Frontend,
        key: &UsageKey,
        usage: &Usage,
        is_member: bool,
        now: u64,
    ) -> io::Result<Self> {
        let status = maps.backend_status(key)?;
        let closes_in_seconds = status.and_then(|it| units::seconds_left(it.closes_at()?, now));
        let failure = status.as_ref().and_then(describe_failure).unwrap_or_default();
        let condition = Condition::of(frontend, status.as_ref(), usage, is_member, now);
        let share_percent = match condition {
            Condition::SlowStart(ramp) => Some(ramp.0 * 100 / Ramp::FULL.0),
            _ => None,
        };
        let why = match condition {
            Condition::Plain(BackendState::Serving) => None,
            Condition::Plain(BackendState::Draining) => Some("its weight is 0".into()),
            Condition::Plain(BackendState::Unhealthy) => Some(failure),
            Condition::Plain(BackendState::LastResort) => {
                Some(format!("{failure}; still used because all backends fail their checks"))
            }
            Condition::Plain(BackendState::Removed) => {
                Some("it was removed from the Service, or is not ready".into())
            }
            Condition::Plain(BackendState::Unused) => {
                Some("it is no longer a ready endpoint for this address".into())
            }
            Condition::Ejected => Some(describe_ejection(maps, key, usage)?.into()),
            Condition::SlowStart(_) => {
                share_percent.map(|percent| format!("it gets {percent}% of its normal share"))
            }
        };
        Ok(Self { state: condition.name(), why, share_percent, closes_in_seconds })
    }

    pub fn is_ejected(&self) -> bool {
        self.state == Condition::Ejected.name()
    }

    /// The state and its cause in a few words, unless the backend is simply serving.
    pub fn describe(&self) -> Option<String> {
        let label = match BackendState::from_name(self.state) {
            Some(BackendState::Unhealthy | BackendState::LastResort) => "unhealthy",
            Some(_) => "draining",
            None if self.is_ejected() => "ejected",
            None => "slow start",
        };
        let closing =
            self.closes_in_seconds.map(|seconds| format!("; its connections will be reset in {seconds}s"));
        Some(format!("{label}: {}{}", self.why.as_ref()?, closing.unwrap_or_default()))
    }

    pub fn style(&self) -> Style {
        match BackendState::from_name(self.state) {
            Some(BackendState::Serving) => PLAIN,
            Some(BackendState::Unhealthy | BackendState::LastResort) => BAD,
            _ if self.is_ejected() => BAD,
            _ => WARNING,
        }
    }
}

fn describe_failure(status: &BackendStatus) -> Option<String> {
    Some(format!("the health check on port {} fails: {}", status.failing_port, status.failure()?))
}

fn describe_ejection(maps: &Maps, key: &UsageKey, usage: &Usage) -> io::Result<&'static str> {
    let refusals = maps.refusals.as_ref().map_or(Ok(None), |refusals| refusals.get(key))?;
    let refuses = refusals.is_some_and(|it| it.ejected_until == usage.passed_over_until);
    Ok(if refuses { REFUSES } else { "it does not answer" })
}
