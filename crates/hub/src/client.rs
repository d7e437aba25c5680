//! The requests that are made of the Hub: list a revision, describe a file, read a file.

use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;
use ureq::config::RedirectAuthHeaders;
use ureq::http::{Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, RequestBuilder};

use crate::cache::is_plain_name;
use crate::model_id::ModelId;
use crate::settings::Settings;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// Marks a failure of the network or the server, which may pass, as opposed to a refusal.
#[derive(Debug)]
pub struct Unreachable;

impl std::fmt::Display for Unreachable {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("the connection to the Hub failed; check the network and HF_ENDPOINT, then run again")
    }
}

/// One commit of a repository.
pub struct Listing {
    /// The commit's hash.
    pub commit: String,
    /// The paths of all its files.
    pub files: Vec<String>,
}

/// What the Hub says about a file before it is read.
pub struct RemoteFile {
    /// The file's name in the repository.
    pub name: String,
    /// The name of its blob: for a large file, the SHA-256 of its contents.
    pub etag: String,
    /// Its size in bytes.
    pub size: u64,
    url: String,
}

/// A connection to one repository.
pub struct Client<'a> {
    agent: Agent,
    settings: &'a Settings,
    id: &'a ModelId,
}

impl<'a> Client<'a> {
    /// Prepares to make requests. Certificates are checked against the system's roots, as company proxies need.
    pub fn new(id: &'a ModelId, settings: &'a Settings) -> Self {
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but spares every build a large C library")]
        let cryptography = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(cryptography);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("latentq/", env!("CARGO_PKG_VERSION")))
            // Large files redirect to a storage service, which must not see the token.
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(settings.timeout));
        Self { agent: config.build().new_agent(), settings, id }
    }

    /// The commit that the revision points to, and its files.
    pub fn list(&self) -> Result<Listing> {
        #[derive(Deserialize)]
        struct Answer {
            sha: String,
            siblings: Vec<Sibling>,
        }
        #[derive(Deserialize)]
        struct Sibling {
            rfilename: String,
        }
        let revision = self.id.revision.replace('/', "%2F").replace('+', "%2B");
        let url = format!("{}/api/models/{}/revision/{revision}", self.settings.endpoint, self.id.repository);
        let body = self.send(self.agent.get(url))?.into_body().read_to_vec().context(Unreachable)?;
        let answer: Answer =
            serde_json::from_slice(&body).context("the server's answer is not a list of files; check HF_ENDPOINT")?;
        ensure!(is_plain_name(&answer.sha), "the server's commit {:?} is not a hash; check HF_ENDPOINT", answer.sha);
        Ok(Listing { commit: answer.sha, files: answer.siblings.into_iter().map(|file| file.rfilename).collect() })
    }

    /// The blob name and size of a file.
    pub fn describe(&self, commit: &str, name: &str) -> Result<RemoteFile> {
        let url = format!("{}/{}/resolve/{commit}/{name}", self.settings.endpoint, self.id.repository);
        // The Hub describes a large file in its redirect; the storage service behind it has other tags.
        let mut response = self.send(self.agent.head(&url).config().max_redirects(0).build())?;
        if response.status().is_redirection() && !response.headers().contains_key("x-linked-size") {
            response = self.send(self.agent.head(&url))?;
        }
        let header = |linked: &str, plain: &str| {
            response.headers().get(linked).or_else(|| response.headers().get(plain))?.to_str().ok()
        };
        let etag = header("x-linked-etag", "etag").map(|tag| tag.trim_start_matches("W/").trim_matches('"'));
        let size = header("x-linked-size", "content-length").and_then(|size| size.parse().ok());
        let (etag, size) = (etag.filter(|etag| is_plain_name(etag)).zip(size))
            .context("the server gave no usable ETag and size; check HF_ENDPOINT")?;
        Ok(RemoteFile { name: name.into(), etag: etag.into(), size, url })
    }

    /// A file's bytes and the offset that they start at: `from`, or 0 if the server cannot resume.
    pub fn read(&self, file: &RemoteFile, from: u64) -> Result<(u64, impl Read + use<>)> {
        let mut request = self.agent.get(&file.url);
        if from > 0 {
            request = request.header("range", format!("bytes={from}-"));
        }
        let response = self.send(request)?;
        let start = if response.status() == StatusCode::PARTIAL_CONTENT { from } else { 0 };
        Ok((start, response.into_body().into_reader()))
    }

    /// The first `length` bytes of a file, even from a server that sends all of it.
    pub fn read_start(&self, file: &RemoteFile, length: u64) -> Result<impl Read + use<>> {
        let request = self.agent.get(&file.url).header("range", format!("bytes=0-{}", length - 1));
        Ok(self.send(request)?.into_body().into_reader().take(length))
    }

    fn send(&self, mut request: RequestBuilder<WithoutBody>) -> Result<Response<Body>> {
        if let Some(token) = &self.settings.token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        request.call().map_err(|error| match error {
            // The Hub answers 401 for a repository that does not exist, so as not to reveal private ones.
            ureq::Error::StatusCode(status @ (401 | 403 | 404)) => anyhow!(
                "there is no such folder, and the Hub answered {status}; check the name and the revision, and for a \
                 gated or private model set HF_TOKEN to a token that may read it"
            ),
            ureq::Error::Http(_) | ureq::Error::BadUri(_) => {
                anyhow!("HF_ENDPOINT must be an http:// or https:// address, and HF_TOKEN one line of plain text")
            }
            _ => anyhow!(error).context(Unreachable),
        })
    }
}
