//! A real etcd and kube-apiserver.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::process::Command;
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use ureq::http::Request;

use crate::http::Client;
use crate::process::{Log, Process};
use crate::wait::within;
use crate::{Family, Host, scaled};

/// The port of the first API server.
pub const PORT: u16 = 6443;

/// Where [`ApiServer::admit`] puts a node's kubeconfig. The server's own host has the administrator's there.
pub const KUBECONFIG: &str = "/run/kubeconfig";

const CERTIFICATE: &str = "/run/certs/apiserver.crt";

/// A control plane on a machine, with priority and fairness on.
///
/// The token `proxy` has kube-proxy's identity, and so only its permissions.
pub struct ApiServer {
    host: Host,
    client: Client,
    /// The running API servers, by port.
    servers: Mutex<BTreeMap<u16, Process>>,
    log: Log,
    _etcd: Process,
}

impl ApiServer {
    /// Starts etcd and one API server on a [`Host::machine`], and waits until they are ready.
    pub fn new(host: &Host) -> Result<Self> {
        host.exec("openssl ecparam -name prime256v1 -genkey -noout -out /run/accounts.key")?;
        host.write("/run/tokens.csv", "admin,admin,1,system:masters\nproxy,system:kube-proxy,2\n")?;
        let log = Log::new("etcd and kube-apiserver")?;
        let mut etcd = Command::new("etcd");
        etcd.args(["--data-dir=/run/etcd", "--quota-backend-bytes=4000000000"]);
        let _etcd = Process::spawn(host, etcd, &log)?;
        let api =
            Self { host: host.clone(), client: Client::new(host), servers: Mutex::default(), log, _etcd };
        api.start(PORT)?;
        host.write(KUBECONFIG, api.kubeconfig("admin"))?;
        Ok(api)
    }

    /// Starts an API server on a port, and waits until it is ready.
    pub fn start(&self, port: u16) -> Result<()> {
        let mut command = Command::new("kube-apiserver");
        // Collecting garbage less often saves time in starting and in writing many objects.
        command.env("GOGC", "300");
        command.arg(format!("--secure-port={port}"));
        command.arg(format!("--advertise-address={}", self.host.address(Family::V4)));
        command.args([
            "--etcd-servers=http://127.0.0.1:2379",
            "--cert-dir=/run/certs",
            "--token-auth-file=/run/tokens.csv",
            "--authorization-mode=RBAC",
            "--service-cluster-ip-range=10.96.0.0/16,fd00:96::/112",
            "--service-account-issuer=https://kubernetes.default.svc",
            "--service-account-key-file=/run/accounts.key",
            "--service-account-signing-key-file=/run/accounts.key",
            "--allow-privileged",
            // The endpoints of the `kubernetes` Service are left to the tests.
            "--endpoint-reconciler-type=none",
        ]);
        let mut process = Process::spawn(&self.host, command, &self.log)?;
        within(scaled(120.0), || {
            process.check_running()?;
            self.send(port, "GET", "/readyz", &Value::Null)?;
            self.send(port, "GET", "/api/v1/namespaces/default", &Value::Null)
        })?;
        self.servers.lock().unwrap().insert(port, process);
        Ok(())
    }

    /// Kills the API server on a port.
    pub fn stop(&self, port: u16) {
        self.servers.lock().unwrap().remove(&port);
    }

    /// The address of the API server on a port.
    pub fn url(&self, port: u16) -> String {
        format!("https://{}", self.host.at(Family::V4, port))
    }

    /// Writes [`KUBECONFIG`] on a node.
    pub fn admit(&self, node: &Host) -> Result<()> {
        node.write(CERTIFICATE, self.host.read(CERTIFICATE)?)?;
        node.write(KUBECONFIG, self.kubeconfig("proxy"))
    }

    /// Runs some of kube-controller-manager's controllers, whose names have commas between them.
    pub fn start_controllers(&self, names: &str) -> Result<Process> {
        let mut command = Command::new("kube-controller-manager");
        command.args([format!("--kubeconfig={KUBECONFIG}"), format!("--controllers={names}")]);
        command.args(["--leader-elect=false", "--secure-port=0", "--flex-volume-plugin-dir=/run/plugins"]);
        Process::spawn(&self.host, command, &self.log)
    }

    /// Runs kubectl as the administrator, with arguments split at white space and text for its standard input.
    pub fn kubectl(&self, arguments: &str, input: &str) -> Result<String> {
        self.host
            .feed(&format!("kubectl --kubeconfig={KUBECONFIG} --cache-dir=/run/cache {arguments}"), input)
    }

    fn kubeconfig(&self, token: &str) -> String {
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": {"server": self.url(PORT), "certificate-authority": CERTIFICATE}}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        });
        config.to_string()
    }

    /// Has the next server that starts make a new CA and certificate.
    pub fn discard_certificate(&self) -> Result<()> {
        self.host.exec("rm -r /run/certs").map(drop)
    }

    /// The metrics of the first server, in Prometheus' text format.
    pub fn metrics(&self) -> Result<String> {
        self.send(PORT, "GET", "/metrics", &Value::Null)
    }

    /// Sends a request as the administrator to any running server. `PATCH` means a merge patch.
    pub fn request(&self, method: &str, path: &str, body: &Value) -> Result<Value> {
        let port = *self.servers.lock().unwrap().keys().next().context("no API server is running")?;
        Ok(serde_json::from_str(&self.send(port, method, path, body)?)?)
    }

    /// Creates a Node, Service or EndpointSlice, with its status.
    pub fn create(&self, object: &Value) -> Result<()> {
        self.request("POST", collection(object), object)?;
        self.write_status(object)
    }

    /// Reports that a Pod of the default namespace is ready at this address, as its kubelet would.
    pub fn mark_pod_ready(&self, name: &str, address: IpAddr) -> Result<()> {
        let ready = json!({"type": "Ready", "status": "True"});
        let status =
            json!({"phase": "Running", "podIP": address, "podIPs": [{"ip": address}], "conditions": [ready]});
        let path = format!("/api/v1/namespaces/default/pods/{name}/status");
        self.request("PATCH", &path, &json!({"status": status})).map(drop)
    }

    /// Replaces an object that exists, with its status.
    pub fn replace(&self, object: &Value) -> Result<()> {
        self.request("PUT", &path(object), object)?;
        self.write_status(object)
    }

    /// Deletes an object.
    pub fn delete(&self, object: &Value) -> Result<()> {
        self.request("DELETE", &path(object), &Value::Null).map(drop)
    }

    fn write_status(&self, object: &Value) -> Result<()> {
        if let Some(status) = object.get("status") {
            self.request("PATCH", &format!("{}/status", path(object)), &json!({"status": status}))?;
        }
        Ok(())
    }

    fn send(&self, port: u16, method: &str, path: &str, body: &Value) -> Result<String> {
        let request = Request::builder()
            .method(method)
            .uri(self.url(port) + path)
            .header("Authorization", "Bearer admin")
            .header(
                "Content-Type",
                if method == "PATCH" { "application/merge-patch+json" } else { "application/json" },
            )
            .body(if body.is_null() { String::new() } else { body.to_string() })?;
        let response = self.client.send(request)?;
        ensure!(response.status().is_success(), "{method} {path}: {} {}", response.status(), response.body());
        Ok(response.into_body())
    }
}

fn collection(object: &Value) -> &'static str {
    match object["kind"].as_str() {
        Some("Node") => "/api/v1/nodes",
        Some("Service") => "/api/v1/namespaces/default/services",
        _ => "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices",
    }
}

/// The API path of a Node, Service or EndpointSlice.
pub fn path(object: &Value) -> String {
    format!("{}/{}", collection(object), object["metadata"]["name"].as_str().unwrap_or_default())
}
