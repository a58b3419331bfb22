//! Counts requests to the API server under client-go's names, which dashboards read.

use std::sync::LazyLock;
use std::time::Duration;

use hyper::{Method, StatusCode};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

type Labels<const N: usize> = [(&'static str, String); N];

const BUCKETS: [f64; 12] = [0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 15.0, 30.0, 60.0];

static REQUESTS: LazyLock<Family<Labels<3>, Counter>> = LazyLock::new(Family::default);
static DURATIONS: LazyLock<Family<Labels<2>, Histogram>> =
    LazyLock::new(|| Family::new_with_constructor(|| Histogram::new(BUCKETS)));

/// Adds the `rest_client_*` metrics to `registry`.
pub(crate) fn register_client_metrics(registry: &mut Registry) {
    registry.register("rest_client_requests", "Requests to the API server", REQUESTS.clone());
    let help = "Time until the API server began to respond";
    registry.register("rest_client_request_duration_seconds", help, DURATIONS.clone());
}

pub(super) fn observe(method: &Method, host: &str, status: Option<StatusCode>, took: Duration) {
    let code = status.as_ref().map_or("<error>", StatusCode::as_str);
    REQUESTS
        .get_or_create(&[("code", code.into()), ("host", host.into()), ("method", method.to_string())])
        .inc();
    DURATIONS
        .get_or_create(&[("host", host.into()), ("verb", method.to_string())])
        .observe(took.as_secs_f64());
}
