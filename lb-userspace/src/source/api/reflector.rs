//! Lists and watches one kind of object for ever, by the rules of client-go's reflector.
//!
//! A request that fails is repeated after a pause, and loses no progress.
//! Only a resource version that the server cannot serve leads to a new list.
//!
//! kube's `watcher` cannot take this place. It begins a list anew when one page fails,
//! never gives up a version that is too new, and may list from a cache that is behind the last watch.

use std::marker::PhantomData;
use std::mem;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::StatusCode;
use kube::client::Body;
use serde_json::Value;
use tokio::time::{Instant, sleep, timeout};

use super::backoff::Backoff;
use super::client::Server;
use super::decode::{self, Decoded};
use super::failure::Failure;
use super::labels::LabelFilter;
use super::query::{Freshness, Query};
use super::servers::Servers;
use crate::source::convert::Resource;
use crate::source::item::{Item, Kind, Object};
use crate::source::lifeline;
use crate::source::shared::Shared;

/// The server itself gives up on a list after a minute.
const LIST_PATIENCE: Duration = Duration::from_secs(65);
/// Priority and fairness may keep a request in its queue for 15 seconds.
const WATCH_PATIENCE: Duration = Duration::from_secs(40);
const DISCOVERY_PATIENCE: Duration = Duration::from_secs(15);
/// Far above any object that etcd can hold.
const LONGEST_EVENT: usize = 64 << 20;
/// A watch that ends sooner has failed. One that ends later is resumed without a pause.
const SHORTEST_WATCH: Duration = Duration::from_secs(1);
/// A watch that lasted this long shows that the server works again.
const STABLE_WATCH: Duration = Duration::from_secs(10);
/// How much longer the pauses are for a kind that this cluster does not offer to the agent.
const UNAVAILABLE_FACTOR: u32 = 5;
const COMPLAINT_INTERVAL: Duration = Duration::from_secs(60);

pub(super) struct Reflector<R> {
    servers: Arc<Servers>,
    shared: Arc<Shared>,
    node_name: String,
    /// How long a watch may be silent before it is replaced.
    silence_limit: Duration,
    query: Query,
    labels: LabelFilter,
    /// The list in progress. Without one, the next request is a watch.
    listing: Option<Listing>,
    /// The resource version that the store has reached, where a watch resumes.
    version: String,
    /// Whether there has been a failure, and no sign since that the server knows `version`.
    version_in_doubt: bool,
    /// Paces the repeats of a failed request.
    retries: Backoff,
    /// Paces whole lists, which stay expensive even if each of them succeeds.
    relists: Backoff,
    /// When the failure that is going on was last logged.
    complained: Option<Instant>,
    /// A failure with another cause is logged at once.
    logged_cause: String,
    resource: PhantomData<fn() -> R>,
}

struct Listing {
    freshness: Freshness,
    objects: Vec<Decoded>,
    next_page: Option<String>,
}

impl Listing {
    fn new(freshness: Freshness) -> Self {
        Self { freshness, objects: Vec::new(), next_page: None }
    }
}

/// How a watch ended, if not in a failure.
enum WatchEnd {
    Closed,
    Silent,
}

impl<R: Resource> Reflector<R> {
    pub fn new(
        servers: &Arc<Servers>,
        shared: &Arc<Shared>,
        node_name: &str,
        silence_limit: Duration,
    ) -> Self {
        Self {
            servers: servers.clone(),
            shared: shared.clone(),
            node_name: node_name.into(),
            silence_limit,
            query: Query::new(R::KIND, node_name),
            labels: LabelFilter::default(),
            listing: Some(Listing::new(Freshness::Any)),
            version: String::new(),
            version_in_doubt: false,
            retries: Backoff::new(),
            relists: Backoff::new(),
            complained: None,
            logged_cause: String::new(),
            resource: PhantomData,
        }
    }

    /// Has an object count as deleted while it lacks `label`.
    pub fn with_label(mut self, label: &str) -> Self {
        self.query.require_label(label);
        self
    }

    pub async fn run(mut self) {
        let servers = self.servers.clone();
        loop {
            let server = servers.current();
            let result =
                if self.listing.is_some() { self.list_page(server).await } else { self.watch(server).await };
            if let Err(failure) = result {
                sleep(self.recover(server, &failure)).await;
            }
        }
    }

    /// Prepares the next attempt, and returns the pause that precedes it.
    fn recover(&mut self, server: &Server, failure: &Failure) -> Duration {
        let (url, kind) = (&server.url, R::KIND.name());
        self.version_in_doubt = true;
        if let Some(freshness) = self.new_list_after(failure) {
            tracing::debug!(%url, "listing {kind} objects again: {failure}");
            if self.listing.replace(Listing::new(freshness)).is_some() {
                self.set_lost(true);
            }
            return self.relists.next_pause(failure.retry_after());
        }
        let pause = self.retries.next_pause(failure.retry_after());
        match failure.status() {
            Some(StatusCode::BAD_REQUEST) if self.query.drop_cluster_ip_selector() => Duration::ZERO,
            Some(StatusCode::FORBIDDEN | StatusCode::NOT_FOUND) if R::KIND == Kind::ServiceCidr => {
                if self.complained.replace(Instant::now()).is_none() {
                    tracing::info!(%url, "continuing without ServiceCIDRs: {failure}");
                }
                self.shared.edit(|state| state.mark_listed(R::KIND));
                pause * UNAVAILABLE_FACTOR
            }
            // Waiting for the permission would keep every Service from being served.
            Some(StatusCode::FORBIDDEN) if R::KIND == Kind::Pod => {
                if self.complained.replace(Instant::now()).is_none() {
                    tracing::warn!(%url, "--pod-weights needs the permission to list and watch Pods: {failure}");
                }
                self.set_lost(true);
                self.shared.edit(|state| state.mark_listed(R::KIND));
                pause
            }
            status => {
                let cause = failure.to_string();
                let is_due = self.complained.is_none_or(|last| last.elapsed() >= COMPLAINT_INTERVAL);
                if is_due || cause != self.logged_cause {
                    let hint = if status.is_none() { lifeline::hint(url) } else { "" };
                    tracing::warn!(%url, "cannot watch {kind} objects, and will keep trying: {cause}{hint}");
                    self.complained = Some(Instant::now());
                    self.logged_cause = cause;
                }
                self.set_lost(true);
                self.servers.give_up_on(server);
                pause
            }
        }
    }

    /// The list that has to follow `failure`, if repeating the request cannot help.
    ///
    /// It is never older than the store, unless etcd itself has gone back.
    fn new_list_after(&self, failure: &Failure) -> Option<Freshness> {
        if failure.is_version_too_new() {
            return Some(Freshness::Latest);
        }
        let expired = failure.status() == Some(StatusCode::GONE);
        if let Some(listing) = &self.listing {
            let bad_token = listing.next_page.is_some() && failure.status() == Some(StatusCode::BAD_REQUEST);
            return (expired || bad_token).then_some(Freshness::Latest);
        }
        // A resumed watch would stop at the same malformed event.
        let stuck = matches!(failure, Failure::Malformed(_));
        (expired || stuck).then(|| Freshness::NotOlderThan(self.version.clone()))
    }

    fn set_lost(&self, lost: bool) {
        self.shared.lock().lost[R::KIND as usize] = lost;
    }

    /// Fetches the next page. After the last one, the whole list replaces what the store had.
    async fn list_page(&mut self, server: &Server) -> Result<(), Failure> {
        let Some(listing) = &mut self.listing else { return Ok(()) };
        let request = self.query.list(&listing.freshness, listing.next_page.as_deref())?;
        let page = decode::page::<R>(server.fetch(request, LIST_PATIENCE).await?, &self.node_name)?;
        self.retries.reset();
        listing.objects.extend(page.objects);
        listing.next_page = page.metadata.next_page.filter(|token| !token.is_empty());
        if listing.next_page.is_some() {
            return Ok(());
        }

        let items = self.labels.filter_list(mem::take(&mut listing.objects), server).await;
        let advertised = if holds_lifeline(&items, server) { advertised_address(server).await } else { None };
        tracing::debug!(url = %server.url, count = items.len(), "listed {} objects", R::KIND.name());
        self.shared.edit(|state| {
            state.store.replace(R::KIND, items);
            state.lost[R::KIND as usize] = false;
            state.advertised = advertised.or(state.advertised);
            state.mark_listed(R::KIND);
        });
        self.listing = None;
        self.version = page.metadata.resource_version;
        self.version_in_doubt = false;
        Ok(())
    }

    /// Follows one watch to its end. After `Ok`, the next may begin at once.
    async fn watch(&mut self, server: &Server) -> Result<(), Failure> {
        let body = server.send(self.query.watch(&self.version)?, WATCH_PATIENCE).await?.into_body();
        let changes = self.labels.begin_watch(server).await;
        self.apply(changes);

        let (started, first_version) = (Instant::now(), self.version.clone());
        let end = self.read_events(body, server).await;
        let lasted = started.elapsed();
        let made_progress = self.version != first_version && !matches!(end, Err(Failure::Refused { .. }));
        if made_progress || lasted >= STABLE_WATCH {
            self.retries.reset();
        }
        match end {
            Ok(WatchEnd::Silent) => self.leave_silent_server(server).await,
            Ok(WatchEnd::Closed) if lasted < SHORTEST_WATCH => {
                Err(Failure::Broken("the watch closed immediately".into()))
            }
            Ok(WatchEnd::Closed) => Ok(()),
            Err(Failure::Broken(cause)) if lasted >= SHORTEST_WATCH => {
                tracing::debug!(url = %server.url, "resuming the watch of {} objects: {cause}", R::KIND.name());
                self.version_in_doubt = true;
                Ok(())
            }
            Err(failure) => Err(failure),
        }
    }

    /// The cluster may be quiet, or the server stuck, or etcd restored from a backup.
    ///
    /// A restored server accepts a watch from a version that it has not reached, and then sends nothing.
    /// It admits the mistake only when it is asked for a list.
    async fn leave_silent_server(&mut self, server: &Server) -> Result<(), Failure> {
        if self.version_in_doubt {
            server.fetch(self.query.version_check(&self.version)?, LIST_PATIENCE).await?;
            self.version_in_doubt = false;
        }
        self.servers.give_up_on(server);
        Ok(())
    }

    async fn read_events(&mut self, mut body: Body, server: &Server) -> Result<WatchEnd, Failure> {
        let started = Instant::now();
        let mut is_established = false;
        let mut buffer = Vec::new();
        loop {
            // A server accepts a watch even if it is about to end it with an error.
            if !is_established && started.elapsed() >= SHORTEST_WATCH {
                is_established = true;
                self.note_recovery(server);
            }
            let patience = if is_established {
                self.silence_limit
            } else {
                SHORTEST_WATCH.saturating_sub(started.elapsed())
            };
            let frame = match timeout(patience, body.frame()).await {
                Ok(Some(frame)) => frame.map_err(Failure::broken)?,
                // An event that was cut short comes again in the next watch.
                Ok(None) => return Ok(WatchEnd::Closed),
                Err(_) if is_established => return Ok(WatchEnd::Silent),
                Err(_) => continue,
            };
            let Ok(data) = frame.into_data() else { continue };
            let whole = data.iter().rposition(|&byte| byte == b'\n').map(|end| buffer.len() + end + 1);
            buffer.extend_from_slice(&data);
            if let Some(whole) = whole {
                self.apply_events(&buffer[..whole], server).await?;
                buffer = buffer.split_off(whole);
            } else if buffer.len() > LONGEST_EVENT {
                return Err(Failure::malformed("a watch event exceeds the size limit"));
            }
        }
    }

    fn note_recovery(&mut self, server: &Server) {
        self.set_lost(false);
        if self.complained.take().is_some() {
            tracing::info!(url = %server.url, "watching {} objects again", R::KIND.name());
        }
    }

    async fn apply_events(&mut self, lines: &[u8], server: &Server) -> Result<(), Failure> {
        let events: Vec<_> = decode::watch_events::<R>(lines, &self.node_name).collect();
        for event in events {
            let event = event?;
            if let Some(object) = event.change {
                let changes = self.labels.filter_change(object, server).await;
                self.apply(changes);
            }
            if !event.resource_version.is_empty() {
                self.version = event.resource_version;
                self.version_in_doubt = false;
            }
        }
        Ok(())
    }

    fn apply(&self, changes: Vec<Item>) {
        self.shared.edit(|state| changes.into_iter().for_each(|item| state.store.set(item)));
    }
}

/// Whether `items` holds the `kubernetes` Service, and `server` is dialled through it.
fn holds_lifeline(items: &[Item], server: &Server) -> bool {
    let name = lifeline::name();
    items.iter().filter(|item| item.name == name).any(|item| match &item.object {
        Some(Object::Service { service, .. }) => {
            service.cluster_ips.iter().any(|&ip| lifeline::leads_to(&server.url, ip))
        }
        _ => false,
    })
}

/// The address that the server gives as its own in API discovery, which every client may read.
async fn advertised_address(server: &Server) -> Option<SocketAddr> {
    let versions: Value = server.get_json("/api", DISCOVERY_PATIENCE).await.ok()?;
    versions["serverAddressByClientCIDRs"][0]["serverAddress"].as_str()?.parse().ok()
}
