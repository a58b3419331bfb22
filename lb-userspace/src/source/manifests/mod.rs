//! Follows a file or folder of manifests. A file that turns bad keeps its last good objects.

mod link;
mod lint;
mod read;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::Metadata;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use self::read::Contents;
use super::item::{Item, Kind, Name, Object};
use super::shared::Shared;
use crate::config::{Config, DetectLocal};
use crate::files::Watch;
use crate::model::{Node, printable};

pub(super) struct Manifests {
    path: PathBuf,
    node_name: String,
    shared: Arc<Shared>,
    watch: Watch,
    files: BTreeMap<PathBuf, Loaded>,
}

#[derive(Default)]
struct Loaded {
    /// The version of the file that was last tried, good or bad.
    version: Version,
    items: Vec<Item>,
    /// The first thing that is wrong with that version.
    error: Option<String>,
}

impl Loaded {
    /// A file with an invalid object may be cut short. Its valid objects count, but it removes none.
    fn update(&mut self, path: &Path, contents: Contents) -> Result<()> {
        // A failed `command > file` leaves nothing at all, which must not take Services down.
        ensure!(
            !contents.blank || self.items.is_empty(),
            "{path:?} is empty: to remove its objects, delete it or leave `---` in it"
        );
        self.error = contents.errors.first().map(|error| format!("{error:#}"));
        for error in &contents.errors {
            tracing::error!(
                "{error:#}; keeping the last good state of this object, and of any \
                 object that was removed from the file"
            );
        }
        let valid: HashSet<_> = contents.items.iter().map(|item| (item.kind, &item.name)).collect();
        self.items.retain(|old| !contents.errors.is_empty() && !valid.contains(&(old.kind, &old.name)));
        self.items.extend(contents.items);
        Ok(())
    }
}

/// Changes when a file is written or replaced, or a symlink to it is swapped.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Version {
    device: u64,
    inode: u64,
    size: u64,
    /// The seconds and nanoseconds of the inode's change time.
    changed: (i64, i64),
}

impl Version {
    fn of(metadata: &Metadata) -> Self {
        Self {
            device: metadata.dev(),
            inode: metadata.ino(),
            size: metadata.len(),
            changed: (metadata.ctime(), metadata.ctime_nsec()),
        }
    }
}

impl Manifests {
    /// Reads every file. At start there is no good state to keep, so any bad file is an error.
    pub fn load(path: &Path, config: &Config, shared: Arc<Shared>) -> Result<Self> {
        let (node_name, watch) = (config.node_name.clone(), Watch::new(path));
        let mut this = Self { path: path.into(), node_name, shared, watch, files: BTreeMap::new() };
        for (path, version) in this.scan()? {
            let Contents { items, errors, blank, .. } = read::read(&path, &this.node_name)?;
            let errors: Vec<_> = errors.iter().map(ToString::to_string).collect();
            ensure!(errors.is_empty(), errors.join("\n"));
            if blank {
                tracing::warn!("{path:?} is empty");
            }
            this.files.insert(path, Loaded { version, items, error: None });
        }
        if !this.files.values().flat_map(|file| &file.items).any(|item| item.kind == Kind::Service) {
            tracing::warn!(
                "--manifests {path:?} contains no Service yet; in a folder, only \
                 *.yaml, *.yml and *.json files are read"
            );
        }
        this.publish();

        let node = this.shared.lock().store.node().clone();
        let name = &this.node_name;
        ensure!(
            config.detect_local != DetectLocal::NodeCidr || !node.pod_cidrs.is_empty(),
            "the NodeCIDR mode of local traffic detection needs a Node named \
             {name} with spec.podCIDRs in the manifests"
        );
        if node.addresses.is_empty() && config.node_port_addresses.needs_node() {
            tracing::warn!(
                "NodePorts are set to listen on the node's primary address, which is \
                 unknown: set --bind-address, or add a Node named {name}"
            );
        }
        Ok(this)
    }

    pub async fn follow(mut self) {
        let mut last_error = None;
        loop {
            tokio::select! {
                () = self.watch.wait() => {}
                () = self.shared.reload_requested.notified() => {
                    self.files.values_mut().for_each(|file| file.version = Version::default());
                }
            }
            let error = self.reload().err().map(|error| format!("{error:#}"));
            if let Some(error) = error.as_ref().filter(|_| error != last_error) {
                tracing::error!("{error}; keeping the last good state");
            }
            let errors = error.iter().chain(self.files.values().filter_map(|file| file.error.as_ref()));
            self.shared.lock().rejections = errors.map(|error| printable(error)).collect();
            last_error = error;
        }
    }

    fn reload(&mut self) -> Result<()> {
        let present = self.scan()?;
        let (mut changed, mut settled) = (false, true);
        for (path, &version) in &present {
            if self.files.get(path).is_some_and(|file| file.version == version) {
                continue;
            }
            let result = read::read(path, &self.node_name);
            let rewritten = !std::fs::metadata(path).is_ok_and(|now| Version::of(&now) == version);
            if rewritten || self.watch.is_being_written(path) {
                settled = false;
                continue;
            }
            let file = self.files.entry(path.clone()).or_default();
            file.version = version;
            match result.and_then(|contents| file.update(path, contents)) {
                Ok(()) => changed = true,
                Err(error) => {
                    tracing::error!("{error:#}; keeping the file's last good state");
                    file.error = Some(format!("{error:#}"));
                }
            }
        }
        // Objects may be on their way from a deleted file to one that is still being written.
        if settled {
            let before = self.files.len();
            self.files.retain(|path, _| present.contains_key(path));
            changed |= self.files.len() != before;
        }
        if changed {
            tracing::info!(path = ?self.path, "reloaded the manifests");
            self.publish();
        }
        Ok(())
    }

    /// The files to read. Hidden ones are editors' scratch files, or a ConfigMap's own machinery.
    fn scan(&self) -> Result<BTreeMap<PathBuf, Version>> {
        let context = || format!("--manifests {:?}", self.path);
        let metadata = std::fs::metadata(&self.path).with_context(context)?;
        if !metadata.is_dir() {
            return Ok(BTreeMap::from([(self.path.clone(), Version::of(&metadata))]));
        }
        let mut found = BTreeMap::new();
        for entry in std::fs::read_dir(&self.path).with_context(context)? {
            let entry = entry.with_context(context)?;
            let (path, name) = (entry.path(), entry.file_name().to_string_lossy().to_lowercase());
            if name.starts_with('.') || ![".yaml", ".yml", ".json"].iter().any(|end| name.ends_with(end)) {
                continue;
            }
            match std::fs::metadata(&path) {
                Ok(metadata) if metadata.is_dir() => {}
                Ok(metadata) => {
                    found.insert(path, Version::of(&metadata));
                }
                // A key that has left a ConfigMap is a dangling link for a moment.
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => return Err(error).with_context(|| format!("{path:?}")),
            }
        }
        Ok(found)
    }

    fn publish(&self) {
        let all = self
            .files
            .iter()
            .flat_map(|(path, file)| file.items.iter().map(move |item| (path.as_path(), item)));
        let mut by_kind = Kind::IN_MANIFESTS.map(|_| Vec::new());
        let mut peers = HashMap::new();
        for item in link::link(all) {
            match item.object {
                Some(Object::Peer(addresses)) => peers.extend([(item.name.name, addresses)]),
                _ => by_kind[item.kind as usize].push(item),
            }
        }
        let nodes = &mut by_kind[Kind::Node as usize];
        if nodes.is_empty() {
            let name = Name { namespace: String::new(), name: self.node_name.clone() };
            let object = Some(Object::Node(Node { seen: true, eligible: true, ..Node::default() }));
            nodes.push(Item { kind: Kind::Node, name, object, flaws: Vec::new() });
        }
        self.shared.edit(|state| {
            state.store.replace_peers(peers);
            for (kind, items) in Kind::IN_MANIFESTS.into_iter().zip(by_kind) {
                state.store.replace(kind, items);
                state.mark_listed(kind);
            }
        });
    }
}
