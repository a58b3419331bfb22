//! Why a request to the API server failed.

use std::error::Error;
use std::fmt;
use std::time::Duration;

use hyper::header::RETRY_AFTER;
use hyper::{StatusCode, http};
use kube::core::Status;

use crate::model::printable;

#[derive(Debug)]
pub(super) enum Failure {
    /// The server answered with an error, and perhaps a `Retry-After` header in seconds.
    Refused { status: Box<Status>, retry_after: Option<u32> },
    /// It could not be reached, or fell silent, or the connection broke.
    Broken(String),
    /// Its answer could not be parsed.
    Malformed(String),
}

impl Failure {
    /// Words an error by its root cause. The layers of hyper and kube above it add only their own names.
    pub fn broken(error: impl Error) -> Self {
        let root = std::iter::successors(error.source(), |&cause| cause.source()).last();
        Self::Broken(root.map_or_else(|| error.to_string(), ToString::to_string))
    }

    pub fn malformed(error: impl fmt::Display) -> Self {
        Self::Malformed(error.to_string())
    }

    /// Reads an error response. Load balancers, and priority and fairness, answer in plain text.
    pub fn refused(head: &http::response::Parts, body: &[u8]) -> Self {
        let mut status = serde_json::from_slice(body).unwrap_or_else(|_| Status {
            message: String::from_utf8_lossy(body).trim().chars().take(200).collect(),
            ..Status::default()
        });
        status.code = head.status.as_u16();
        let retry_after = head.headers.get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
        Self::Refused { status: status.into(), retry_after }
    }

    pub fn status(&self) -> Option<StatusCode> {
        let Self::Refused { status, .. } = self else { return None };
        StatusCode::from_u16(status.code).ok()
    }

    /// How long the server asked to be left alone.
    pub fn retry_after(&self) -> Duration {
        let Self::Refused { status, retry_after } = self else { return Duration::ZERO };
        let in_status = status.details.as_ref().map(|details| details.retry_after_seconds);
        Duration::from_secs(retry_after.or(in_status).unwrap_or(0).into())
    }

    /// Whether the server has not reached the resource version that it was asked for.
    pub fn is_version_too_new(&self) -> bool {
        let Self::Refused { status, .. } = self else { return false };
        let mut causes = status.details.iter().flat_map(|details| &details.causes);
        causes.any(|cause| cause.reason == "ResourceVersionTooLarge")
            || status.message.contains("Too large resource version")
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Refused { status, .. } => {
                write!(f, "status {}: {}", status.code, printable(&status.message))
            }
            Self::Broken(message) => f.write_str(&printable(message)),
            Self::Malformed(message) => write!(f, "malformed response: {}", printable(message)),
        }
    }
}
