//! A checkpoint folder: its config and every tensor of its shards.

use std::collections::{BTreeSet, HashMap};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use indexmap::IndexMap;
use rayon::prelude::*;
use serde::Deserialize;

use crate::shard::Shard;
use crate::{ConfigFile, Matrix, Tensor, dialect, digest, read_json};

pub const INDEX: &str = "model.safetensors.index.json";
pub const SINGLE_SHARD: &str = "model.safetensors";

#[derive(Deserialize)]
struct Index {
    weight_map: HashMap<String, String>,
}

/// An open checkpoint. Opening reads headers only.
pub struct Checkpoint {
    /// Where it is.
    pub folder: PathBuf,
    /// Its `config.json`.
    pub config: ConfigFile,
    shards: Vec<Shard>,
    tensors: IndexMap<String, Arc<Tensor>>,
}

impl Checkpoint {
    /// Maps the shards that the index names or, with no index, the folder's safetensors files.
    pub fn open(folder: &Path) -> Result<Self> {
        let config = ConfigFile::read(&folder.join(ConfigFile::NAME))?;
        let index_path = folder.join(INDEX);
        let index: Option<Index> = index_path.exists().then(|| read_json(&index_path)).transpose()?;
        let names = match &index {
            Some(index) => indexed_shards(index, &index_path)?,
            None => unindexed_shards(folder)?,
        };
        let opened: Vec<_> = names.par_iter().map(|name| Shard::open(folder, name)).collect();

        let (mut shards, mut tensors) = (Vec::new(), IndexMap::<String, Arc<Tensor>>::new());
        for result in opened {
            let (shard, contents) = result?;
            for tensor in contents {
                if let Some(first) = tensors.get(tensor.name()) {
                    bail!("{tensor} is also in {}; remove the file that does not belong", first.file);
                }
                tensors.insert(tensor.name().to_owned(), Arc::new(tensor));
            }
            shards.push(shard);
        }
        let listed = index.iter().flat_map(|index| &index.weight_map);
        if let Some((name, file)) = listed.filter(|(name, _)| !tensors.contains_key(*name)).min() {
            bail!("{} puts tensor `{name}` in {file}, which lacks it; download both again", index_path.display());
        }
        Ok(Self { folder: folder.into(), config, shards, tensors })
    }

    /// Every tensor, in the order of the files.
    pub fn tensors(&self) -> impl ExactSizeIterator<Item = &Arc<Tensor>> {
        self.tensors.values()
    }

    /// A tensor, if it is there.
    pub fn get(&self, name: &str) -> Option<&Arc<Tensor>> {
        self.tensors.get(name)
    }

    /// A tensor that must be there.
    pub fn tensor(&self, name: &str) -> Result<&Arc<Tensor>> {
        self.get(name).with_context(|| self.missing(name))
    }

    /// The weights of a linear module, plain or quantized.
    pub fn matrix(&self, module: &str, shape: [usize; 2]) -> Result<Matrix> {
        let found = dialect::find(module, shape, |suffix| self.get(&format!("{module}.{suffix}")).cloned())?;
        found.with_context(|| self.missing(&format!("{module}.weight")))
    }

    /// Whether a linear module has weights, plain or quantized.
    pub fn has_matrix(&self, module: &str) -> bool {
        ["weight", "weight_packed"].iter().any(|suffix| self.get(&format!("{module}.{suffix}")).is_some())
    }

    fn missing(&self, name: &str) -> String {
        format!("tensor `{name}` is missing from {}; check that all shards match config.json", self.folder.display())
    }

    /// The name and the header bytes of each weight file.
    pub fn headers(&self) -> impl Iterator<Item = (&str, &[u8])> {
        self.shards.iter().map(|shard| (shard.name.as_str(), &shard.header[..]))
    }

    /// The total size of the weight files.
    pub fn bytes(&self) -> u64 {
        self.shards.iter().map(Shard::bytes).sum()
    }

    /// A hash of the config and of every tensor, whatever the sharding. It reads the tensors not yet hashed.
    pub fn fingerprint(&self) -> String {
        let describe = |tensor: &Tensor| {
            format!("{} {} {:?} {}\n", tensor.name(), tensor.spec.dtype, tensor.spec.shape, tensor.digest())
        };
        let mut lines: Vec<_> =
            self.tensors().collect::<Vec<_>>().into_par_iter().map(|tensor| describe(tensor)).collect();
        lines.par_sort_unstable();
        digest((self.config.canonical() + &lines.concat()).as_bytes())
    }

    /// Stops the pages read so far from counting as this process's memory.
    pub fn release_pages(&self) {
        self.shards.iter().for_each(Shard::release_pages);
    }
}

fn indexed_shards(index: &Index, path: &Path) -> Result<Vec<String>> {
    let names: BTreeSet<_> = index.weight_map.values().collect();
    ensure!(!names.is_empty(), "{} lists no tensors; download it again", path.display());
    for name in &names {
        let inside = Path::new(name).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        ensure!(inside, "{} names `{name}`, which is outside its folder; use plain file names", path.display());
    }
    Ok(names.into_iter().cloned().collect())
}

fn unindexed_shards(folder: &Path) -> Result<Vec<String>> {
    let mut names = BTreeSet::new();
    for entry in folder.read_dir().with_context(|| format!("cannot list {}", folder.display()))? {
        names.extend(
            entry?
                .file_name()
                .into_string()
                .ok()
                .filter(|name| name.ends_with(".safetensors") && !name.starts_with('.')),
        );
    }
    ensure!(
        !names.is_empty(),
        "{} has no .safetensors files; pickled weights are never loaded, so save the model as safetensors",
        folder.display()
    );
    Ok(if names.contains(SINGLE_SHARD) { vec![SINGLE_SHARD.into()] } else { names.into_iter().collect() })
}
