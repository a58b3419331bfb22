//! The API servers that the agent may use, and which of them it does.

use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result};
use hyper::Uri;

use super::client::Server;

pub(super) struct Servers {
    /// In an order of this agent's own, so that agents spread out at first and after a server fails.
    all: Vec<Server>,
    current: AtomicUsize,
}

impl Servers {
    pub fn new(credentials: &kube::Config, masters: &[Uri]) -> Result<Self> {
        let urls = if masters.is_empty() { std::slice::from_ref(&credentials.cluster_url) } else { masters };
        if credentials.proxy_url.is_some() {
            tracing::warn!(
                "proxy-url and HTTPS_PROXY have no effect: the agent connects to the API server directly"
            );
        }
        let server = |url| {
            Server::new(url, credentials).with_context(|| format!("cannot set up the client for {url}"))
        };
        let mut all: Vec<_> = urls.iter().map(server).collect::<Result<_>>()?;
        fastrand::shuffle(&mut all);
        Ok(Self { all, current: AtomicUsize::new(0) })
    }

    pub fn urls(&self) -> impl Iterator<Item = &Uri> {
        self.all.iter().map(|server| &server.url)
    }

    pub fn current(&self) -> &Server {
        &self.all[self.current.load(Ordering::Relaxed)]
    }

    /// Moves on from `failed`, unless the reflector of another kind already has.
    pub fn give_up_on(&self, failed: &Server) {
        let current = self.current.load(Ordering::Relaxed);
        if std::ptr::eq(&self.all[current], failed) {
            self.current.store((current + 1) % self.all.len(), Ordering::Relaxed);
        }
    }
}
