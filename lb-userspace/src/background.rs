//! A thread with a runtime of its own, for work that must go on while the agent is in a long system call.

use anyhow::{Context, Result};
use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

/// Its tasks end when it is dropped.
pub(crate) struct Background {
    handle: Handle,
    _stop: oneshot::Sender<()>,
}

impl Background {
    /// Starts the thread, which inherits the caller's namespaces.
    pub fn start(name: &str) -> Result<Self> {
        let runtime =
            Builder::new_current_thread().enable_all().build().context("cannot create an async runtime")?;
        let handle = runtime.handle().clone();
        let (stop, stopped) = oneshot::channel();
        let thread = std::thread::Builder::new().name(name.into());
        thread.spawn(move || runtime.block_on(stopped)).context("cannot start a thread")?;
        Ok(Self { handle, _stop: stop })
    }

    /// Where to spawn tasks.
    pub fn handle(&self) -> &Handle {
        &self.handle
    }

    /// Runs a task that nothing else supervises. Should it panic, the process ends: a restart costs
    /// no traffic, whereas an agent that has stopped watching would look healthy and go stale.
    pub fn spawn_vital(&self, task: impl Future<Output = ()> + Send + 'static) {
        let task = self.handle.spawn(task);
        self.handle.spawn(async move {
            if task.await.is_err_and(|error| error.is_panic()) {
                std::process::abort();
            }
        });
    }
}
