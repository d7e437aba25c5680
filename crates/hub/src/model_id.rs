//! Tells a Hub id from a path that does not lead to a model's folder.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::cache::is_plain_name;

/// Extensions that show a name to be a file's and not a repository's.
const FILE_EXTENSIONS: [&str; 4] = [".safetensors", ".json", ".gguf", ".bin"];

/// A repository on the Hub, at a branch, a tag or a commit.
#[derive(Debug, PartialEq, Eq)]
pub struct ModelId {
    /// `owner/name`.
    pub repository: String,
    /// `main` unless the id names another.
    pub revision: String,
}

impl ModelId {
    /// Reads `owner/name[@revision]` from an argument that is not an existing folder.
    pub fn parse(model: &str) -> Result<Self> {
        ensure!(!Path::new(model).exists(), "{model} is a file; give the model's folder, which holds its config.json");
        let (repository, revision) = model.split_once('@').unwrap_or((model, "main"));
        let (owner, name) = repository
            .split_once('/')
            .filter(|(owner, name)| is_plain_name(owner) && is_plain_name(name) && revision.split('/').all(is_ref_part))
            .with_context(|| format!("there is no folder `{model}`, and it is not a Hub id (owner/name[@revision])"))?;
        let looks_like_path = Path::new(owner).is_dir() || FILE_EXTENSIONS.iter().any(|end| name.ends_with(end));
        ensure!(
            model.contains('@') || !looks_like_path,
            "there is no folder `{model}`; check the path, or write {model}@main if it is a Hub id"
        );
        Ok(Self { repository: repository.into(), revision: revision.into() })
    }
}

/// Tags may also hold a `+`, as versions do.
fn is_ref_part(part: &str) -> bool {
    is_plain_name(&part.replace('+', "_"))
}

impl std::fmt::Display for ModelId {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self.revision.as_str() {
            "main" => formatter.write_str(&self.repository),
            revision => write!(formatter, "{}@{revision}", self.repository),
        }
    }
}
