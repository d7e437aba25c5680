//! A checkpoint: its config and every tensor of its weight files.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use indexmap::IndexMap;
use rayon::prelude::*;
use serde::Deserialize;

use crate::dialect::{self, Dialect, Quantization};
use crate::documents::{refuse_special_files, stays_inside};
use crate::manifest::{Hashes, Manifest};
use crate::shard::Shard;
use crate::{ConfigFile, Matrix, Tensor, Unusable, digest, gguf, in_steps, read_json};

pub const INDEX: &str = "model.safetensors.index.json";
pub const SINGLE_SHARD: &str = "model.safetensors";

#[derive(Deserialize)]
struct Index {
    weight_map: HashMap<String, String>,
}

/// An open checkpoint. Opening reads headers, and the few numbers that other dialects store another way.
///
/// Whatever a folder's dialect, its tensors are shown under the names and conventions of compressed-tensors.
pub struct Checkpoint {
    /// Where it is: a folder, or a GGUF file.
    pub folder: PathBuf,
    /// Its `config.json`.
    pub config: ConfigFile,
    /// What its configs say of its quantization.
    pub quantization: Quantization,
    shards: Vec<Shard>,
    tensors: IndexMap<String, Arc<Tensor>>,
    /// The tensors as the files have them, where that differs.
    on_disk: Option<Vec<Arc<Tensor>>>,
    /// A GGUF file, and those of its modules that no one plain tensor holds.
    gguf: Option<(gguf::File, gguf::Modules)>,
}

impl Checkpoint {
    /// Maps a GGUF file, the shards that a folder's index names or, with no index, its safetensors files.
    pub fn open(folder: &Path) -> Result<Self> {
        if folder.is_file() {
            return Self::open_gguf(folder);
        }
        refuse_special_files(folder)?;
        let config = ConfigFile::read(&folder.join(ConfigFile::NAME))?;
        let quantization = Quantization::read(folder, &config)?;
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
        let mut on_disk = None;
        if let Some(translated) = dialect::translate(&tensors, &quantization)? {
            on_disk = Some(std::mem::replace(&mut tensors, translated).into_values().collect());
        }
        Ok(Self { folder: folder.into(), config, quantization, shards, tensors, on_disk, gguf: None })
    }

    fn open_gguf(path: &Path) -> Result<Self> {
        let (file, shard) = gguf::File::map(path)?;
        let (config, (tensors, modules)) = (file.config()?, file.restore()?);
        Ok(Self {
            folder: path.into(),
            config,
            quantization: Quantization::of(Dialect::Gguf),
            shards: vec![shard],
            tensors: tensors.into_iter().map(|tensor| (tensor.name().to_owned(), tensor)).collect(),
            on_disk: None,
            gguf: Some((file, modules)),
        })
    }

    /// The GGUF file, if it is one.
    pub fn gguf(&self) -> Option<&gguf::File> {
        self.gguf.as_ref().map(|(file, _)| file)
    }

    /// What differs from a GGUF file's own hashes or from a manifest's, or nothing if there are none to check.
    pub fn hash_problems(&self, hashes: Option<&Hashes>) -> Option<Vec<String>> {
        self.gguf().map(|file| file.hash_problems(|| self.release_pages())).or_else(|| Some(hashes?.problems(self)))
    }

    /// Fails if latentq wrote it and it no longer matches its hashes. Gives whether it has any.
    pub fn verify(&self) -> Result<bool> {
        let manifest = Manifest::find(&self.folder)?;
        let problems = self.hash_problems(manifest.as_ref().map(|manifest| &manifest.hashes));
        if let Some([first, others @ ..]) = problems.as_deref() {
            let more = if others.is_empty() { String::new() } else { format!(" ({} more problems)", others.len()) };
            let remedy = manifest.map(|_| format!("; if it was changed on purpose, remove its {}", Manifest::NAME));
            bail!(Unusable(format!(
                "{} is damaged: {first}{more}{}",
                self.folder.display(),
                remedy.unwrap_or_default()
            )));
        }
        Ok(problems.is_some())
    }

    /// The ids that its config, and then its generation config, give the token `bos`, `eos`, `pad` or `unk`.
    pub fn token_ids(&self, name: &str) -> Result<Vec<u32>> {
        let path = self.folder.join(ConfigFile::GENERATION);
        let generation =
            match self.gguf().and_then(|file| file.side_files().find(|(name, _)| *name == ConfigFile::GENERATION)) {
                Some((_, text)) => Some(ConfigFile::parse(text, &path)?),
                None => path.is_file().then(|| ConfigFile::read(&path)).transpose()?,
            };
        let configs =
            [self.config.text_model(), self.config.root()].into_iter().chain(generation.iter().map(ConfigFile::root));
        let values = configs.filter_map(|config| config.value(&format!("{name}_token_id")));
        let ids = values.flat_map(|value| value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice));
        Ok(ids.filter_map(|id| id.as_u64()?.try_into().ok()).collect())
    }

    /// Every tensor, under the name and with the data that its file has.
    pub fn tensors_on_disk(&self) -> impl Iterator<Item = &Arc<Tensor>> {
        self.on_disk.iter().flatten().chain(self.tensors().take_while(|_| self.on_disk.is_none()))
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
        if let Some(matrix) = self.gguf.as_ref().and_then(|(_, modules)| modules.get(module)) {
            ensure!([matrix.rows, matrix.columns] == shape, "{} does not have the shape {shape:?}", matrix.data);
            return Ok(matrix.clone());
        }
        let found = dialect::find(module, shape, self.quantization.tile, |suffix| self.part(module, suffix))?;
        found.with_context(|| self.missing(&format!("{module}.weight")))
    }

    /// The weights of a quantized module, in the shape that its own tensors imply.
    pub fn quantized_matrix(&self, module: &str) -> Result<Matrix> {
        self.matrix(module, dialect::implied_shape(module, |suffix| self.part(module, suffix))?)
    }

    fn part(&self, module: &str, suffix: &str) -> Option<Arc<Tensor>> {
        self.get(&format!("{module}.{suffix}")).cloned()
    }

    /// Whether a linear module has weights, plain or quantized.
    pub fn has_matrix(&self, module: &str) -> bool {
        ["weight", "weight_packed"].iter().any(|suffix| self.get(&format!("{module}.{suffix}")).is_some())
    }

    fn missing(&self, name: &str) -> String {
        // A tensor that some tool renamed is among its module's siblings.
        let parent = name.rsplitn(3, '.').nth(2).map(|parent| format!("{parent}."));
        let beside: Vec<_> = self.tensors.keys().filter_map(|other| other.strip_prefix(parent.as_ref()?)).collect();
        let beside = (1..=12).contains(&beside.len()).then(|| format!(", which has {} there", beside.join(", ")));
        let (folder, beside) = (self.folder.display(), beside.unwrap_or_default());
        format!("tensor `{name}` is missing from {folder}{beside}; check that all shards match config.json")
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
        let mut lines = Vec::new();
        for step in in_steps(self.tensors()) {
            lines.par_extend(step.into_par_iter().map(|tensor| describe(tensor)));
            self.release_pages();
        }
        lines.par_sort_unstable();
        digest((self.config.canonical() + &lines.concat()).as_bytes())
    }

    /// A hash that changes whenever the config or a weight file does, and that reads no weights.
    pub fn stamp(&self) -> String {
        let files = self.shards.iter().map(|shard| format!("{} {}\n", shard.name, shard.mapping.stamp()));
        digest((self.config.canonical() + &files.collect::<String>()).as_bytes())
    }

    /// Fails if a weight file was written to, replaced or removed since it was opened.
    pub fn check_unchanged(&self) -> Result<()> {
        self.shards.iter().try_for_each(|shard| shard.mapping.check_unchanged())
    }

    /// Stops the pages read so far from counting as this process's memory.
    pub fn release_pages(&self) {
        self.shards.iter().for_each(|shard| shard.mapping.release_pages());
    }
}

fn indexed_shards(index: &Index, path: &Path) -> Result<Vec<String>> {
    let names: BTreeSet<_> = index.weight_map.values().collect();
    ensure!(!names.is_empty(), "{} lists no tensors; download it again", path.display());
    for name in &names {
        ensure!(
            stays_inside(name),
            "{} names `{name}`, which is outside its folder; use plain file names",
            path.display()
        );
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
