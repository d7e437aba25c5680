//! The `HF_*` variables, read as `huggingface_hub` reads them.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};

const DEFAULT_TIMEOUT_SECONDS: u32 = 30;

/// Where the Hub and the cache are. It does not implement `Debug`, so that the token cannot be printed by accident.
pub struct Settings {
    /// The Hub's address, with no slash at the end.
    pub endpoint: String,
    /// The access token, if there is one.
    pub token: Option<String>,
    /// The folder that holds the cached repositories.
    pub cache: PathBuf,
    /// Whether the network is off limits.
    pub offline: bool,
    /// How long the server may stay silent.
    pub timeout: Duration,
}

impl Settings {
    /// Reads the settings through `lookup`. An empty variable counts as unset.
    pub fn from_variables(lookup: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let variable = |name| lookup(name).and_then(trimmed);
        let folder = |name| variable(name).and_then(expand_home);
        let home = folder("HF_HOME")
            .or_else(|| Some(folder("XDG_CACHE_HOME")?.join("huggingface")))
            .or_else(|| Some(std::env::home_dir()?.join(".cache/huggingface")));
        let saved_token = || std::fs::read_to_string(home.as_ref()?.join("token")).ok().and_then(trimmed);
        let timeout = variable("HF_HUB_DOWNLOAD_TIMEOUT").map_or(Ok(DEFAULT_TIMEOUT_SECONDS), |text| text.parse());
        Ok(Self {
            endpoint: variable("HF_ENDPOINT")
                .as_deref()
                .unwrap_or("https://huggingface.co")
                .trim_end_matches('/')
                .into(),
            token: variable("HF_TOKEN").or_else(saved_token),
            cache: folder("HF_HUB_CACHE")
                .or_else(|| Some(home.as_ref()?.join("hub")))
                .context("there is no home folder to keep downloads in; set HF_HOME")?,
            offline: variable("HF_HUB_OFFLINE")
                .is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str())),
            timeout: Duration::from_secs(timeout.context("set HF_HUB_DOWNLOAD_TIMEOUT to a number of seconds")?.into()),
        })
    }
}

fn trimmed(text: String) -> Option<String> {
    Some(text.trim().to_owned()).filter(|text| !text.is_empty())
}

/// CI files and service units set variables without a shell to expand `~`.
fn expand_home(path: String) -> Option<PathBuf> {
    match path.strip_prefix("~/") {
        Some(rest) => Some(std::env::home_dir()?.join(rest)),
        None => Some(path.into()),
    }
}
