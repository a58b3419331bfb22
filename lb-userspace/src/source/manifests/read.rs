//! Finds the objects in one manifest file, and refuses those that an API server would have refused.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Error, Result, bail};

use super::lint::lint;
use crate::files::{Document, File, MAX_REPORTED};
use crate::source::convert::Resource;
use crate::source::item::{INVALID_FIELD, Item, Kind, Object};
use crate::source::wire;

const FILE_LIMIT: u64 = 64 << 20;

/// What a file holds.
#[derive(Default)]
pub(super) struct Contents {
    pub items: Vec<Item>,
    /// One for each invalid object. After the first few, the file is read no further.
    pub errors: Vec<Error>,
    /// The kinds of the objects that were skipped.
    other_kinds: BTreeSet<String>,
    /// Whether it holds no text but white space.
    pub blank: bool,
}

pub(super) fn read(path: &Path, node_name: &str) -> Result<Contents> {
    let is_wanted = |api_version: Option<&str>, kind: &str| {
        is_list_of_ours(api_version, kind) || our_kind(api_version, kind).is_some()
    };
    let file = File::read_kinds(path, FILE_LIMIT, is_wanted)?;
    let mut contents = Contents { blank: file.blank, ..Contents::default() };
    contents.collect(file.documents(), None, node_name);
    if !contents.other_kinds.is_empty() {
        tracing::info!(?path, kinds = ?contents.other_kinds, "skipping objects of other kinds");
    }
    Ok(contents)
}

impl Contents {
    /// `implied` is the kind of the items of a typed list, such as a `ServiceList`, which need not repeat it.
    fn collect<'a>(
        &mut self,
        documents: impl Iterator<Item = Document<'a>>,
        implied: Option<&str>,
        node_name: &str,
    ) {
        for document in documents {
            if self.errors.len() >= MAX_REPORTED {
                break;
            }
            if let Err(error) = self.add(&document, implied, node_name) {
                self.errors.push(error);
            }
        }
    }

    fn add(&mut self, document: &Document, implied: Option<&str>, node_name: &str) -> Result<()> {
        let kind = document.kind.as_deref().or(implied).unwrap_or_default();
        let api_version = document.api_version.as_deref();
        // kubectl writes a list's kind after its items, so a list without one is cut short.
        if kind.is_empty() && !document.is_sequence() {
            bail!(
                document.message("kind", "is missing: this is not a Kubernetes object, or it is truncated")
            );
        }
        if document.is_sequence() || (document.is_list() && is_list_of_ours(api_version, kind)) {
            self.collect(document.items()?, kind.strip_suffix("List"), node_name);
            return Ok(());
        }
        match our_kind(api_version, kind) {
            Some(ours) if kind != ours.name() => {
                bail!(document.message("kind", format!("must be spelt {}", ours.name())))
            }
            Some(_) if document.is_list() => self.collect(document.items()?, None, node_name),
            Some(ours) => self.items.push(object(document, ours, node_name)?),
            None => self.skip(document, kind, node_name),
        }
        Ok(())
    }

    /// Passes over an object of another kind. Nothing in it is an error.
    fn skip(&mut self, document: &Document, kind: &str, node_name: &str) {
        if document.repeats_kind {
            let message = format!("is repeated, and the last one, {kind}, is skipped: is a `---` missing?");
            tracing::warn!("{}", document.message("kind", message));
        }
        if !kind.chars().all(|c| c.is_ascii_alphanumeric() || c == '-') {
            let message = format!("{kind:?} is not a valid kind, so the object is skipped");
            tracing::warn!("{}", document.message("kind", message));
        }
        if self.other_kinds.len() < MAX_REPORTED {
            self.other_kinds.insert(kind.into());
        }
        // kubectl takes any object with `items` for a list, so those that are valid objects count.
        if let Ok(items) = document.items() {
            let mut inside = Self::default();
            inside.collect(items, None, node_name);
            self.items.append(&mut inside.items);
        }
    }
}

fn object(document: &Document, kind: Kind, node_name: &str) -> Result<Item> {
    let value = document.value()?;
    let mut item = match kind {
        Kind::Service => document.decode::<wire::Service>(&value)?.to_item(node_name),
        Kind::Slice => document.decode::<wire::Slice>(&value)?.to_item(node_name),
        Kind::Node => {
            let node = document.decode::<wire::Node>(&value)?;
            let item = node.to_item(node_name);
            Item { object: item.object.or_else(|| Some(Object::Peer(node.addresses()))), ..item }
        }
        Kind::ServiceCidr => document.decode::<wire::ServiceCidr>(&value)?.to_item(node_name),
        Kind::Pod => document.decode::<wire::Pod>(&value)?.to_item(node_name),
    };
    lint(document, &value, &mut item);
    if let Some(flaw) = item.flaws.iter().find(|flaw| flaw.reason == INVALID_FIELD) {
        bail!(document.message(&flaw.field, &flaw.message));
    }
    item.flaws.truncate(MAX_REPORTED);
    for flaw in &mut item.flaws {
        flaw.located = Some(document.message(&flaw.field, &flaw.message));
    }
    Ok(item)
}

/// Whether `kind` is that of a list which may hold objects for the agent.
fn is_list_of_ours(api_version: Option<&str>, kind: &str) -> bool {
    kind.strip_suffix("List").is_some_and(|of| of.is_empty() || our_kind(api_version, of).is_some())
}

/// The kind that `kind` stands for, even if its case is wrong.
fn our_kind(api_version: Option<&str>, kind: &str) -> Option<Kind> {
    let ours = Kind::IN_MANIFESTS.into_iter().find(|ours| ours.name().eq_ignore_ascii_case(kind.trim()))?;
    // Other API groups have kinds of the same names, such as Knative's Service.
    let group = api_version.and_then(group_of);
    (group.is_none() || group == group_of(ours.api_version())).then_some(ours)
}

fn group_of(api_version: &str) -> Option<&str> {
    api_version.rsplit_once('/').map(|(group, _)| group)
}
