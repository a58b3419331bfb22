//! Applies kube-proxy's precedence between flags and the file, and notices when the file changes.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use clap::parser::ValueSource;
use clap::{ArgMatches, FromArgMatches};

use super::flags::{self, Flags};
use super::settings::{KIND, Settings};
use super::types::{Config, Invocation};
use super::validate::Validator;
use crate::files::{Document, File, Watch};

const FILE_LIMIT: u64 = 1 << 20;

/// Reads the process's arguments. After `--help` or a usage error it exits, as clap does.
pub fn load() -> Result<Invocation> {
    load_from(std::env::args_os()).map_err(|error| match error.downcast::<clap::Error>() {
        Ok(usage) => usage.exit(),
        Err(error) => error,
    })
}

/// Reads a command line, whose first word is the program's name.
pub fn load_from(words: impl IntoIterator<Item = impl Into<OsString>>) -> Result<Invocation> {
    let matches =
        flags::command().try_get_matches_from(words.into_iter().map(|word| flags::normalise(word.into())))?;
    let flags = Flags::from_arg_matches(&matches)?;
    if flags.version.is_some_and(|version| version != "false") {
        println!("lb-agent {}", env!("CARGO_PKG_VERSION"));
        return Ok(Invocation::Done);
    }

    let mut warnings: Vec<_> =
        given(&matches, flags::INERT).map(|flag| format!("{flag} has no effect")).collect();
    let path = flags.config.filter(|path| !path.is_empty()).map(PathBuf::from);
    let file = path.as_deref().map(read_file).transpose()?;
    let document = match (&path, &file) {
        (Some(path), Some(file)) => Some(find_settings(path, file)?),
        _ => None,
    };
    let mut settings =
        match &document {
            Some(document) => {
                let lost = given(&matches, flags::REPLACED);
                warnings.extend(lost.map(|flag| {
                    format!("{flag} is ignored because --config overrides it: set it in the file")
                }));
                Settings::from_document(document, &mut warnings)?
            }
            None => Settings::from_flags(flags.proxy)?,
        };
    if let Some(name) = flags.hostname_override.filter(|name| !name.is_empty()) {
        settings.hostname_override = name;
    }
    if let Some(format) = flags.logging_format {
        if !matches!(format.as_str(), "text" | "json") {
            bail!("--logging-format: {format:?} is neither text nor json");
        }
        settings.logging.format = format;
    }
    settings.logging.verbosity = flags.verbosity.unwrap_or(settings.logging.verbosity);

    let mut config = Validator { settings: &settings, document, warnings }.config(flags.own, flags.master)?;
    config.file_text = file.as_ref().map(File::content).unwrap_or_default();
    config.file = path;
    if flags.check == Some(true) {
        return Ok(Invocation::Run(Config { check_only: true, ..config }));
    }
    if let Some(path) = flags.write_config_to {
        let yaml = serde_saphyr::to_string(&settings)?;
        std::fs::write(&path, yaml).with_context(|| format!("--write-config-to: {path:?}"))?;
        return Ok(Invocation::Done);
    }
    Ok(match (flags.cleanup, flags.init_only) {
        (Some(true), _) => Invocation::Cleanup(config),
        (_, Some(true)) => Invocation::InitOnly(config),
        _ => Invocation::Run(config),
    })
}

/// The flags under `heading` that the command line holds.
fn given(matches: &ArgMatches, heading: &str) -> impl Iterator<Item = String> {
    let command = flags::command();
    let under = command.get_arguments().filter(|arg| arg.get_help_heading() == Some(heading));
    let given =
        under.filter(|arg| matches.value_source(arg.get_id().as_str()) == Some(ValueSource::CommandLine));
    given.filter_map(|arg| Some(format!("--{}", arg.get_long()?))).collect::<Vec<_>>().into_iter()
}

fn read_file(path: &Path) -> Result<File> {
    File::read_kinds(path, FILE_LIMIT, |_, kind| kind == KIND)
}

/// kubeadm's own file holds the settings among documents of other kinds.
fn find_settings<'a>(path: &Path, file: &'a File) -> Result<Document<'a>> {
    let (found, others): (Vec<_>, Vec<_>) = file.documents().partition(|it| it.kind.as_deref() == Some(KIND));
    let mut found = found.into_iter();
    match (found.next(), found.next(), others.first()) {
        (Some(document), None, _) => Ok(document),
        (_, Some(second), _) => {
            bail!(second.message("kind", format!("the file has more than one {KIND}: keep only one")))
        }
        (_, _, Some(other)) if other.kind.as_deref() == Some("ConfigMap") => {
            bail!(other.message(
                "kind",
                format!("expected {KIND}: save only the ConfigMap's config.conf in this file")
            ))
        }
        (_, _, Some(other)) => bail!(other.message("kind", format!("expected {KIND}"))),
        (_, _, None) => bail!("{path:?} is empty: expected a {KIND}"),
    }
}

/// Resolves once the `--config` file holds other settings, and never if there is no such file.
///
/// A file that is missing, half-written or invalid does not count: the next start would fail on it.
pub async fn file_changed(config: &Config) {
    let Some(path) = &config.file else { return std::future::pending().await };
    let mut watch = Watch::new(path);
    let mut last_error = String::new();
    loop {
        match holds_other_settings(path, config).map_err(|error| format!("{error:#}")) {
            _ if watch.is_being_written(path) => {}
            Ok(true) => return,
            Ok(false) => last_error.clear(),
            Err(error) if error == last_error => {}
            Err(error) => {
                tracing::error!("{error}; continuing with the settings that were read at startup");
                last_error = error;
            }
        }
        watch.wait().await;
    }
}

/// Whether the file differs from the one that `config` came from. It is an error if it is then invalid.
fn holds_other_settings(path: &Path, config: &Config) -> Result<bool> {
    let file = read_file(path)?;
    if file.content() == config.file_text {
        return Ok(false);
    }
    let document = find_settings(path, &file)?;
    let mut settings = Settings::from_document(&document, &mut Vec::new())?;
    settings.hostname_override.clone_from(&config.node_name);
    let defaults = Flags::from_arg_matches(&flags::command().try_get_matches_from(["lb-agent"])?)?;
    let validator = Validator { settings: &settings, document: Some(document), warnings: Vec::new() };
    validator.config(defaults.own, Vec::new())?;
    Ok(true)
}
