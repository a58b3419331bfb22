//! Requests to one API server: time limits, compression, and credentials that are rotated.

use std::io::{Cursor, Read};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use flate2::read::MultiGzDecoder;
use http_body_util::BodyExt;
use hyper::header::{ACCEPT, ACCEPT_ENCODING, CONTENT_ENCODING, HeaderValue, USER_AGENT};
use hyper::{Request, Response, StatusCode, Uri};
use hyper_timeout::TimeoutConnector;
use hyper_util::client::legacy::{self, connect::HttpConnector};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::{Body, ConfigExt};
use serde::de::DeserializeOwned;
use tower::{BoxError, ServiceBuilder};

use super::failure::Failure;
use super::{credentials, metrics};

/// For name resolution, TCP and TLS together.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(8);
/// For TCP alone. It allows for two lost SYNs.
const TCP_TIMEOUT: Duration = Duration::from_secs(4);
/// A silent peer is probed at this interval, and given up after three times as long.
const KEEPALIVE: Duration = Duration::from_secs(5);

pub(super) struct Server {
    pub url: Uri,
    client: Mutex<kube::Client>,
    credentials: kube::Config,
}

impl Server {
    pub fn new(url: &Uri, credentials: &kube::Config) -> Result<Self> {
        let mut credentials = credentials.clone();
        credentials.cluster_url = url.clone();
        Ok(Self { url: url.clone(), client: client(&credentials)?.into(), credentials })
    }

    /// Sends a request, and gives the server `patience` to begin a successful answer.
    pub async fn send(
        &self,
        mut request: Request<Vec<u8>>,
        patience: Duration,
    ) -> Result<Response<Body>, Failure> {
        let headers = request.headers_mut();
        headers.entry(ACCEPT).or_insert(HeaderValue::from_static("application/json"));
        headers.insert(USER_AGENT, HeaderValue::from_static(concat!("viplane/", env!("CARGO_PKG_VERSION"))));
        let method = request.method().clone();
        let (client, started) = (self.client().clone(), Instant::now());
        let response = within(patience, client.send(request.map(Body::from))).await;
        let status = response.as_ref().ok().map(Response::status);
        let host = self.url.authority().map_or("", |authority| authority.as_str());
        metrics::observe(&method, host, status, started.elapsed());
        // With no answer, the handshake may have failed, or kube may have refused a token's line end.
        if status.map_or(credentials::are_in_files(&self.credentials), |it| it == StatusCode::UNAUTHORIZED) {
            self.renew();
        }
        let response = response?;
        if response.status().is_success() {
            return Ok(response);
        }
        let (head, body) = response.into_parts();
        Err(Failure::refused(&head, &collect(body, patience).await.unwrap_or_default()))
    }

    /// Fetches a whole answer, which stays compressed until it is read. No pause in it may exceed `patience`.
    pub async fn fetch(
        &self,
        mut request: Request<Vec<u8>>,
        patience: Duration,
    ) -> Result<Box<dyn Read + Send>, Failure> {
        if !self.credentials.disable_compression {
            request.headers_mut().insert(ACCEPT_ENCODING, HeaderValue::from_static("gzip"));
        }
        let (head, body) = self.send(request, patience).await?.into_parts();
        let body = Cursor::new(collect(body, patience).await?);
        let is_compressed = head.headers.get(CONTENT_ENCODING).is_some_and(|encoding| encoding == "gzip");
        Ok(if is_compressed { Box::new(MultiGzDecoder::new(body)) } else { Box::new(body) })
    }

    /// Fetches and parses a small answer.
    pub async fn fetch_json<T: DeserializeOwned>(
        &self,
        request: Request<Vec<u8>>,
        patience: Duration,
    ) -> Result<T, Failure> {
        serde_json::from_reader(self.fetch(request, patience).await?).map_err(Failure::malformed)
    }

    pub async fn get_json<T: DeserializeOwned>(&self, path: &str, patience: Duration) -> Result<T, Failure> {
        self.fetch_json(Request::get(path).body(Vec::new()).map_err(Failure::broken)?, patience).await
    }

    fn client(&self) -> MutexGuard<'_, kube::Client> {
        self.client.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Reads the files of the CA, the client certificate and the token again.
    fn renew(&self) {
        match client(&self.credentials) {
            Ok(renewed) => *self.client() = renewed,
            Err(error) => tracing::debug!("cannot reload the credentials: {error:#}"),
        }
    }
}

/// kube's own client sets no TCP keepalive, so a watch on a vanished server would hang for minutes.
fn client(config: &kube::Config) -> Result<kube::Client> {
    let config = credentials::with_present_token(config.clone())?;
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(TCP_TIMEOUT));
    tcp.set_keepalive(Some(KEEPALIVE));
    tcp.set_keepalive_interval(Some(KEEPALIVE));
    tcp.set_tcp_user_timeout(Some(3 * KEEPALIVE));
    let mut connector = TimeoutConnector::new(config.rustls_https_connector_with_connector(tcp)?);
    connector.set_connect_timeout(Some(CONNECT_TIMEOUT));
    let http = legacy::Client::builder(TokioExecutor::new()).pool_timer(TokioTimer::new()).build(connector);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(http);
    Ok(kube::Client::new(service, "default"))
}

async fn collect(mut body: Body, patience: Duration) -> Result<Vec<u8>, Failure> {
    let mut bytes = Vec::new();
    while let Some(frame) = within(patience, async { body.frame().await.transpose() }).await? {
        bytes.extend_from_slice(&frame.into_data().unwrap_or_default());
    }
    Ok(bytes)
}

async fn within<T>(patience: Duration, work: impl Future<Output = kube::Result<T>>) -> Result<T, Failure> {
    let silent = |_| Failure::Broken(format!("no answer within {} s", patience.as_secs()));
    tokio::time::timeout(patience, work).await.map_err(silent)?.map_err(Failure::broken)
}
