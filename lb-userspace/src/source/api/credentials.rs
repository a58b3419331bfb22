//! What the agent proves itself with to the API server.

use std::fs;

use anyhow::{Result, anyhow, ensure};
use hyper::header::HeaderValue;
use secrecy::ExposeSecret;

use super::kubeconfig;
use crate::config::Config;

/// Finds credentials: the kubeconfig, else the pod's service account.
pub(super) async fn find(config: &Config) -> Result<kube::Config> {
    if let Some(path) = &config.kubeconfig {
        return kubeconfig::load(path, config.masters.first()).await;
    }
    let Some(first) = config.masters.first() else {
        return kube::Config::incluster().map_err(|error| {
            anyhow!("not running in a pod ({error}): pass --kubeconfig FILE, or --manifests PATH")
        });
    };
    let is_https = |url: &hyper::Uri| url.scheme_str() == Some("https");
    // Plain HTTP leads to something like `kubectl proxy`, which adds credentials of its own.
    if !config.masters.iter().any(is_https) {
        return Ok(kube::Config::new(first.clone()));
    }
    ensure!(
        config.masters.iter().all(is_https),
        "--master mixes http and https, but the service account's token is never \
         sent unencrypted: use only https addresses"
    );
    // This finds the service account without the variables that name the `kubernetes` Service.
    kube::Config::incluster_dns().map_err(|error| {
        anyhow!(
            "--master gives no credentials, and there is no service account ({error}): \
             pass --kubeconfig FILE as well"
        )
    })
}

/// Whether any part of the credentials comes from a file, which may be rotated.
pub(super) fn are_in_files(credentials: &kube::Config) -> bool {
    let user = &credentials.auth_info;
    credentials.root_cert_file.is_some() || user.token_file.is_some() || user.client_certificate.is_some()
}

/// Reads a `tokenFile` as Go's client does, and kube does not: ahead of a `token`, and without its line end.
pub(super) fn with_present_token(mut credentials: kube::Config) -> Result<kube::Config> {
    let user = &mut credentials.auth_info;
    if let Some(Ok(text)) = user.token_file.as_ref().map(fs::read_to_string) {
        // kube itself keeps up with a file that it can use.
        user.token = (text.trim() != text).then(|| text.trim().into());
    }
    // kube would panic.
    let fits = user.token.as_ref().is_none_or(|token| HeaderValue::from_str(token.expose_secret()).is_ok());
    ensure!(fits, "the token contains a line break or another control character");
    Ok(credentials)
}
