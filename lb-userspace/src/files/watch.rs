//! Says when a file or folder is worth reading again, and holds off while it is being written.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use notify::event::{AccessKind, AccessMode, EventKind, ModifyKind};
use notify::{Event, RecommendedWatcher, RecursiveMode, Watcher};
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout, timeout_at};

/// Catches what inotify misses: a symlink's target elsewhere, a network file system, a replaced folder.
const POLL: Duration = Duration::from_secs(1);
/// An editor's rename and create, or a ConfigMap's swap, is several events within this time.
const QUIET: Duration = Duration::from_millis(30);
/// How long after its last write a file that is still open counts as unfinished.
const WRITER_PATIENCE: Duration = Duration::from_secs(30);

/// Watches a folder, or the folder around a file, since files get replaced as often as rewritten.
pub(crate) struct Watch {
    folder: PathBuf,
    watcher: Option<RecommendedWatcher>,
    events: mpsc::Receiver<Event>,
    /// Keeps the channel open when there is no watcher.
    _sender: mpsc::Sender<Event>,
    /// When each file that has been written, and not yet closed, was last written.
    open: HashMap<PathBuf, Instant>,
}

impl Watch {
    /// Starts watching. Without inotify, polling alone does the work.
    pub fn new(path: &Path) -> Self {
        let path = std::path::absolute(path).unwrap_or_else(|_| path.into());
        let folder = if path.is_dir() { &path } else { path.parent().unwrap_or(&path) }.to_owned();
        let (sender, events) = mpsc::channel(1024);
        let forward = sender.clone();
        let watcher = notify::recommended_watcher(move |event: notify::Result<Event>| {
            if let Some(event) = event.ok().filter(|event| !is_read(event.kind)) {
                // This is the watcher's own thread. An error means that the `Watch` is gone.
                let _ = forward.blocking_send(event);
            }
        });
        let watcher = watcher
            .and_then(|mut watcher| watcher.watch(&folder, RecursiveMode::NonRecursive).map(|()| watcher))
            .inspect_err(|error| tracing::debug!(?folder, %error, "inotify is unavailable; polling instead"));
        Self { folder, watcher: watcher.ok(), events, _sender: sender, open: HashMap::new() }
    }

    /// Waits until something may have changed.
    pub async fn wait(&mut self) {
        let mut next = timeout(POLL, self.events.recv()).await;
        // A busy neighbour in the folder must not put the reading off for ever.
        let latest = Instant::now() + POLL;
        while let Ok(Some(event)) = next {
            self.note(event);
            if Instant::now() >= latest {
                break;
            }
            next = timeout_at(Instant::now() + QUIET, self.events.recv()).await;
        }
    }

    /// Whether a writer is at work on `path`. Ask after reading, to cover a write that began meanwhile.
    pub fn is_being_written(&mut self, path: &Path) -> bool {
        while let Ok(event) = self.events.try_recv() {
            self.note(event);
        }
        self.open.retain(|_, written| written.elapsed() < WRITER_PATIENCE);
        let watched = self.watcher.as_ref().and(path.file_name());
        watched.is_some_and(|name| self.open.contains_key(&self.folder.join(name)))
    }

    fn note(&mut self, event: Event) {
        for path in event.paths {
            match event.kind {
                EventKind::Modify(ModifyKind::Data(_)) => self.open.insert(path, Instant::now()),
                EventKind::Modify(ModifyKind::Metadata(_)) | EventKind::Create(_) => None,
                _ => self.open.remove(&path),
            };
        }
    }
}

fn is_read(kind: EventKind) -> bool {
    matches!(kind, EventKind::Access(access) if access != AccessKind::Close(AccessMode::Write))
}
