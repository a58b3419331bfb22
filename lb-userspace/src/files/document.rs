//! Splits a file into documents, and words errors with their file, line and field.

use std::cell::OnceCell;
use std::fmt::Display;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::Value;

use super::fields::{MAX_REPORTED, normalise};
use super::other_kinds::{self, KindFilter};
use super::yaml::SyntaxError;
use super::{json, text, yaml};
use crate::model::printable;

/// Several times what an API server takes. Only one object at a time becomes a tree.
const OBJECT_LIMIT: usize = 8 << 20;
/// How deep lists of objects may lie within one another.
const LIST_DEPTH: usize = 4;

/// A file of well-formed YAML or JSON.
pub(crate) struct File {
    name: String,
    /// The documents as JSON, each field on the line where the file has it.
    json: String,
    /// Whether it holds nothing but white space.
    pub blank: bool,
    /// Where the lines end, found for the first message.
    line_ends: OnceCell<Vec<usize>>,
}

impl File {
    /// Reads a file of at most `limit` bytes.
    pub fn read(path: &Path, limit: u64) -> Result<Self> {
        Self::read_kinds(path, limit, |_, _| true)
    }

    /// Like [`read`](Self::read), but objects that are not wanted need only be well-formed, and may be left out.
    pub fn read_kinds(path: &Path, limit: u64, is_wanted: KindFilter) -> Result<Self> {
        let name = printable(&path.to_string_lossy());
        let text = text::read(path, limit).with_context(|| name.clone())?;
        Self::parse(name, text, is_wanted)
    }

    fn parse(name: String, text: String, is_wanted: KindFilter) -> Result<Self> {
        let blank = text.trim().is_empty();
        let json = to_json(text, is_wanted).map_err(|SyntaxError { line, message }| {
            let line = line.map(|line| format!(":{line}")).unwrap_or_default();
            anyhow!("{name}{line}: {}", printable(&message))
        })?;
        Ok(Self { name, json, blank, line_ends: OnceCell::new() })
    }

    /// What the file says, without YAML's comments and styles.
    pub fn content(&self) -> String {
        json::values(&self.json).flat_map(|document| document.split('\n')).collect()
    }

    /// The documents that are not empty.
    pub fn documents(&self) -> impl Iterator<Item = Document<'_>> {
        let texts = json::values(&self.json).filter(|&text| text != "null");
        texts.map(|text| Document::new(self, text, String::new()))
    }

    fn line(&self, offset: usize) -> usize {
        let ends = self.line_ends.get_or_init(|| self.json.match_indices('\n').map(|(at, _)| at).collect());
        1 + ends.partition_point(|&end| end < offset)
    }
}

/// Takes YAML documents, or JSON values that follow one another.
fn to_json(text: String, is_wanted: KindFilter) -> Result<String, SyntaxError> {
    let mut json_error = None;
    if text.trim_start().starts_with(['{', '[']) {
        let mut values = serde_json::Deserializer::from_str(&text).into_iter::<IgnoredAny>();
        match values.find_map(Result::err) {
            None => return Ok(text),
            // YAML in flow style also starts with a brace.
            Some(error) => json_error = Some(SyntaxError::at(error.line(), error)),
        }
    }
    let json = yaml::to_json(&text).or_else(|error| match other_kinds::blank_out(&text, is_wanted) {
        Some(rest) => yaml::to_json(&rest),
        None => Err(error),
    });
    json.map_err(|yaml_error| {
        let error = json_error.unwrap_or(yaml_error);
        error.line.and_then(|line| pasted_from_the_web(&text, line)).unwrap_or(error)
    })
}

/// Names what text picks up on its way from a web page, for which a parser blames a later line.
fn pasted_from_the_web(text: &str, failed_at: usize) -> Option<SyntaxError> {
    // Far above the failure, the same text is more likely part of a long string.
    let mut nearby = (1..=failed_at).zip(text.lines()).skip(failed_at.saturating_sub(3));
    nearby.find_map(|(number, line)| {
        let cause = match line.trim_start_matches(' ') {
            line if line.starts_with("```") => "found a Markdown fence: remove the line",
            line if line.starts_with("//") => {
                "found a // comment, which JSON and YAML do not allow: remove the line"
            }
            line if line.starts_with('\u{a0}') || line.contains(":\u{a0}") => {
                "found a no-break space (U+00A0): replace it with a normal space"
            }
            _ => return None,
        };
        Some(SyntaxError::at(number, cause))
    })
}

/// One document of a file, or one item of a list in it. Only its head is read until more is asked for.
pub(crate) struct Document<'a> {
    file: &'a File,
    text: &'a str,
    /// The path to an item, such as `items[3].`.
    prefix: String,
    /// The array of a list.
    items: Option<&'a str>,
    pub api_version: Option<String>,
    pub kind: Option<String>,
    /// Whether it has several `kind`s, as two objects do that lack the `---` between them.
    pub repeats_kind: bool,
}

impl<'a> Document<'a> {
    fn new(file: &'a File, text: &'a str, prefix: String) -> Self {
        let (mut api_version, mut kinds, mut items) = (None, Vec::new(), text);
        for (key, value) in json::fields(text) {
            match key.as_str() {
                "apiVersion" => api_version = json::string(value),
                "kind" => kinds.push(value),
                "items" => items = value,
                _ => {}
            }
        }
        Self {
            file,
            text,
            prefix,
            items: items.starts_with('[').then_some(items),
            api_version,
            kind: kinds.last().and_then(|kind| json::string(kind)),
            repeats_kind: kinds.len() > 1,
        }
    }

    /// Whether the document is a bare sequence.
    pub fn is_sequence(&self) -> bool {
        self.text.starts_with('[')
    }

    /// Whether the document is a sequence, or has one as its `items`.
    pub fn is_list(&self) -> bool {
        self.items.is_some()
    }

    /// The elements of a list that are not null.
    pub fn items(&self) -> Result<impl Iterator<Item = Document<'a>>> {
        if self.prefix.matches('[').count() >= LIST_DEPTH {
            bail!(self.message("", format!("lists are nested beyond the limit of {LIST_DEPTH}")));
        }
        let key = if self.is_sequence() { "" } else { "items" };
        let items = json::elements(self.items.unwrap_or_default()).enumerate();
        let items = items.filter(|&(_, text)| text != "null");
        Ok(items.map(move |(n, text)| Self::new(self.file, text, format!("{}{key}[{n}].", self.prefix))))
    }

    /// Reads the whole content, without the fields that are null. Of a repeated key the last counts.
    pub fn value(&self) -> Result<Value> {
        if self.text.len() > OBJECT_LIMIT {
            let message = format!("an object is larger than the limit of {} MiB", OBJECT_LIMIT >> 20);
            bail!(self.message("", message));
        }
        // The syntax has been checked, which leaves these three causes.
        let mut value = serde_json::from_str(self.text).map_err(|error| {
            let line = self.line("") + error.line().saturating_sub(1);
            anyhow!(
                "{}:{line}: nested too deeply, a number out of range, or a bad \\u escape",
                self.file.name
            )
        })?;
        normalise(&mut value);
        Ok(value)
    }

    /// Converts the document's [`value`](Self::value).
    pub fn decode<T: DeserializeOwned>(&self, value: &Value) -> Result<T> {
        serde_path_to_error::deserialize(value)
            .map_err(|error| anyhow!(self.message(&error.path().to_string(), error.inner())))
    }

    /// The paths of the first few repeated keys. Call [`value`](Self::value) first, which limits the nesting.
    pub fn repeated_keys(&self) -> Vec<String> {
        json::repeated_keys(self.text, MAX_REPORTED)
    }

    /// `FILE:LINE: FIELD: MESSAGE`. An absent field has the line of the nearest one around it.
    pub fn message(&self, field: &str, message: impl Display) -> String {
        let line = self.line(field);
        let field = format!("{}{field}", self.prefix);
        let field = field.trim_matches('.');
        let separator = if field.is_empty() { "" } else { ": " };
        printable(&format!("{}:{line}: {field}{separator}{message}", self.file.name))
    }

    fn line(&self, field: &str) -> usize {
        self.file.line(json::offset(&self.file.json, self.text) + json::locate(self.text, field))
    }
}

#[cfg(test)]
mod tests;
