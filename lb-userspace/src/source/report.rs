//! Tells of each problem once for as long as it lasts: in the log, and as an Event where there is an API server.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use tokio::sync::mpsc;

use super::api::Event;
use crate::model::{Problem, ServiceName, printable};

/// A Service whose problems keep changing their wording must not grow the record without end.
const REMEMBERED: usize = 64;

pub(super) struct Reporter {
    events: Option<mpsc::Sender<Event>>,
    told: Mutex<HashMap<ServiceName, Vec<Problem>>>,
}

impl Reporter {
    pub fn new(events: Option<mpsc::Sender<Event>>) -> Self {
        Self { events, told: Mutex::default() }
    }

    pub fn tell(&self, mut event: Event) {
        let problem = &mut event.problem;
        problem.message = printable(&problem.message);
        let service = printable(&problem.service.to_string());
        tracing::warn!(%service, reason = %problem.reason, "{}", problem.message);
        if self.events.as_ref().is_some_and(|events| events.try_send(event).is_err()) {
            tracing::debug!(%service, "too many Events are queued, so this problem is only logged");
        }
    }

    /// Records `problem`, and says whether it is new.
    pub fn is_news(&self, problem: &Problem) -> bool {
        let mut told = self.told();
        let told = told.entry(problem.service.clone()).or_default();
        let news = !told.contains(problem);
        if news {
            told.drain(..told.len().saturating_sub(REMEMBERED - 1));
            told.push(problem.clone());
        }
        news
    }

    /// Forgets the problems that have ended, so that each is news again if it returns.
    pub fn forget(&self, has_ended: impl Fn(&Problem) -> bool) {
        self.told().retain(|_, problems| {
            problems.retain(|problem| !has_ended(problem));
            !problems.is_empty()
        });
    }

    fn told(&self) -> MutexGuard<'_, HashMap<ServiceName, Vec<Problem>>> {
        self.told.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
