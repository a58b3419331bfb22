//! What the agent cannot repair, and who is told.

use tracing::{error, info, warn};

use crate::http::HttpServers;

/// What is wrong at present.
#[derive(Clone, Default)]
pub struct Faults {
    /// These fail the health check. That takes the node out of load balancers, which one pod or one Service
    /// must not bring about.
    pub critical: Vec<String>,
    /// These are logged as errors, and the health check only names them.
    pub minor: Vec<String>,
    /// The health check names these too. Whoever found them has logged them.
    pub warnings: Vec<String>,
}

/// Tells the log of each fault once, and the health check of all.
#[derive(Default)]
pub(super) struct FaultLog {
    logged: Vec<String>,
}

impl FaultLog {
    /// How many critical and minor faults there are.
    pub fn count(&self) -> usize {
        self.logged.len()
    }

    pub fn publish(&mut self, faults: Faults, http: &HttpServers) {
        let Faults { critical, minor, warnings } = faults;
        let current = [critical.as_slice(), minor.as_slice()].concat();
        for fault in current.iter().filter(|fault| !self.logged.contains(fault)) {
            error!("{fault}");
        }
        if current.is_empty() && !self.logged.is_empty() {
            info!("all faults are resolved");
        }
        self.logged = current;
        http.set_faults(critical, [minor, warnings].concat());
    }
}

/// Keeps an error that comes again and again from filling the log.
#[derive(Default)]
pub(super) struct RepeatedError(Option<String>);

impl RepeatedError {
    /// Logs a failure, unless the last outcome was the same one.
    pub fn log(&mut self, outcome: anyhow::Result<()>) {
        let message = outcome.err().map(|error| format!("{error:#}"));
        if let Some(new) = message.as_ref().filter(|_| message != self.0) {
            warn!("{new}");
        }
        self.0 = message;
    }
}
