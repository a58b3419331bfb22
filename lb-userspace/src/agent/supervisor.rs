//! Threads without which the agent must not go on.
//!
//! An agent that had lost one would look healthy and go stale, whereas a restart costs no traffic.

use std::thread;

use anyhow::{Context, Error, Result, anyhow};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

/// Starts threads, and notices at once when one of them returns or panics.
pub(super) struct Supervisor {
    sender: UnboundedSender<&'static str>,
    stopped: UnboundedReceiver<&'static str>,
}

/// Sends the name of its thread when that ends, also by unwinding.
struct ExitGuard {
    name: &'static str,
    sender: UnboundedSender<&'static str>,
}

impl Drop for ExitGuard {
    fn drop(&mut self) {
        // Nobody listens once the agent is stopping.
        let _ = self.sender.send(self.name);
    }
}

impl Supervisor {
    pub fn new() -> Self {
        let (sender, stopped) = unbounded_channel();
        Self { sender, stopped }
    }

    /// Runs `work` on a thread of its own, for as long as the agent runs.
    pub fn spawn(&self, name: &'static str, work: impl FnOnce() + Send + 'static) -> Result<()> {
        let guard = ExitGuard { name, sender: self.sender.clone() };
        let run = move || {
            let _guard = guard;
            work();
        };
        let thread = thread::Builder::new().name(name.into());
        thread.spawn(run).with_context(|| format!("cannot start the {name} thread"))?;
        Ok(())
    }

    /// Waits until a thread has stopped, and names it. Cancel-safe.
    pub async fn failure(&mut self) -> Error {
        let name = self.stopped.recv().await.expect("the supervisor holds a sender");
        anyhow!("the {name} thread has stopped: restart lb-agent")
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[tokio::test]
    async fn a_panic_is_noticed_with_no_message_sent_to_the_thread() {
        let mut supervisor = Supervisor::new();
        let (_keep_running, idle) = mpsc::channel::<()>();
        supervisor.spawn("network", move || idle.iter().for_each(drop)).unwrap();
        supervisor.spawn("sweeper", || panic!("on purpose")).unwrap();
        let failure = supervisor.failure().await;
        assert_eq!(failure.to_string(), "the sweeper thread has stopped: restart lb-agent");
    }
}
