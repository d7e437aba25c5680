//! The files beside a checkpoint's weights.

use std::path::Path;

use anyhow::{Context, Result};

use crate::checkpoint::{INDEX, SINGLE_SHARD};
use crate::dialect::modelopt;
use crate::manifest::Manifest;
use crate::{Checkpoint, ConfigFile};

/// Endings of weights in other layouts. A copy would double the size, and a loader might prefer it to ours.
const OTHER_WEIGHTS: [&str; 12] = [
    ".bin",
    ".pt",
    ".pth",
    ".ckpt",
    ".gguf",
    ".h5",
    ".msgpack",
    ".ot",
    ".onnx",
    ".onnx_data",
    ".safetensors",
    ".index.json",
];
/// What follows an output's name in that of its work folder.
pub const WORK_FOLDER_ENDING: &str = ".latentq-work";
/// Deep enough for any repository, and shallow enough to end a loop of links.
const MAX_DEPTH: usize = 8;

/// The files that an output takes over, and those that it leaves behind, as sorted relative paths.
///
/// Hidden files belong to Git or to a download tool, and are in neither list.
pub fn side_files(checkpoint: &Checkpoint) -> Result<(Vec<String>, Vec<String>)> {
    let mut names = Vec::new();
    walk(&checkpoint.folder, "", MAX_DEPTH, &mut names)?;
    let rewritten = |name: &str| {
        [ConfigFile::NAME, INDEX, Manifest::NAME, modelopt::CONFIG].contains(&name)
            || checkpoint.headers().any(|(shard, _)| shard == name)
    };
    names.retain(|name| !rewritten(name));
    names.sort();
    let folder = checkpoint.folder.canonicalize()?;
    let is_other_weights = |name: &str| OTHER_WEIGHTS.iter().any(|ending| name.ends_with(ending));
    Ok(names.into_iter().partition(|name| !is_other_weights(name) && is_file_of_a_model(&folder, name)))
}

/// A link may lead into the Hub's cache or another model's folder. Any other could put a private file in an output.
fn is_file_of_a_model(folder: &Path, name: &str) -> bool {
    let holds_a_model = |place: &Path| {
        place.ends_with("blobs") || ["tokenizer.json", INDEX, SINGLE_SHARD].iter().any(|own| place.join(own).exists())
    };
    let real = folder.join(name).canonicalize();
    real.is_ok_and(|real| real.is_file() && (real.starts_with(folder) || real.parent().is_some_and(holds_a_model)))
}

fn walk(folder: &Path, prefix: &str, depth: usize, names: &mut Vec<String>) -> Result<()> {
    for entry in folder.read_dir().with_context(|| format!("cannot list {}", folder.display()))? {
        let entry = entry?;
        let (name, path) = (format!("{prefix}{}", entry.file_name().to_string_lossy()), entry.path());
        if name[prefix.len()..].starts_with('.')
            || ["__pycache__", WORK_FOLDER_ENDING].iter().any(|end| name.ends_with(end))
        {
            continue;
        }
        if !path.is_dir() {
            names.push(name);
        } else if depth == 0 || entry.file_type()?.is_symlink() || path.join(Manifest::NAME).exists() {
            names.push(name + "/");
        } else {
            walk(&path, &(name + "/"), depth - 1, names)?;
        }
    }
    Ok(())
}
