//! `latentq.json`: what a packed folder holds, how it was made, and how to tell that it is intact.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use anyhow::{Result, ensure};
use rayon::prelude::*;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::documents::{parse_json, refuse_special_files, stays_inside};
use crate::mapping::Mapping;
use crate::writer::write_synced;
use crate::{Checkpoint, digest, in_steps, read_text};

pub(crate) const BLANK_CHECKSUM: &str = "00000000000000000000000000000000";

/// The record of a packed folder. It holds no time stamps, timings or local paths.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Manifest {
    /// The version of the packed format.
    pub format_version: u32,
    /// The hash of this file with this value set to 32 zeros.
    pub checksum: String,
    /// The program that wrote the folder, and its version.
    pub producer: String,
    /// The hash of the source's config and tensors.
    pub source_fingerprint: String,
    /// The options of the run, as a recipe has them.
    pub options: serde_json::Value,
    /// The format of each unit of weights.
    pub plan: Vec<Choice>,
    /// What calibration saw, unless there was none.
    pub calibration: Option<Coverage>,
    /// What the written weights predicted, unless they were never run.
    pub canary: Vec<Canary>,
    /// The hash of everything else in the folder.
    pub hashes: Hashes,
}

/// One unit's place in a plan.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Choice {
    /// The unit: a layer's experts, an MLP, or projections that engines fuse.
    pub unit: String,
    /// Its layer, unless it is outside the layers.
    pub layer: Option<usize>,
    /// What it does in the model.
    pub role: String,
    /// The format or plain type in which it is stored.
    pub format: String,
    /// Whether it keeps the source's bytes.
    pub copied: bool,
    /// The size of its tensors.
    pub bytes: u64,
    /// The KL that this choice alone is predicted to cause, where that was measured.
    pub predicted_kl: Option<f64>,
    /// Why it has this format.
    pub reason: String,
}

/// How well calibration reached the weights.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Coverage {
    /// The number of windows.
    pub windows: usize,
    /// Tokens in each.
    pub length: usize,
    /// The hash of all token ids, as little-endian 32-bit numbers.
    pub tokens_hash: String,
    /// Each solved unit, by name.
    pub units: BTreeMap<String, UnitCoverage>,
}

/// How well calibration reached one unit.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct UnitCoverage {
    /// Experts that no token reached. They were solved, and their inputs scaled, from the whole layer's tokens.
    pub unreached_experts: Vec<usize>,
    /// Matrices whose Hessian had no Cholesky factor. They were rounded by scale search alone.
    pub failed_factorizations: usize,
}

/// A token sequence and how likely the written weights found it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Canary {
    /// The token ids.
    pub tokens: Vec<u32>,
    /// The natural logarithm of the probability of each token after the first.
    pub log_probabilities: Vec<f32>,
}

/// Hashes, each the first 128 bits of BLAKE3 in hexadecimal.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Hashes {
    /// Of each weight file's length prefix and JSON header.
    pub headers: BTreeMap<String, String>,
    /// Of each other file.
    pub files: BTreeMap<String, String>,
    /// Of each tensor's data.
    pub tensors: BTreeMap<String, String>,
}

impl Manifest {
    /// The file's name.
    pub const NAME: &str = "latentq.json";
    /// The version that this build writes.
    pub const VERSION: u32 = 1;

    /// The manifest of a folder that has one.
    pub fn find(folder: &Path) -> Result<Option<Self>> {
        folder.join(Self::NAME).exists().then(|| Self::read(folder)).transpose()
    }

    /// Reads a folder's manifest and checks its checksum.
    pub fn read(folder: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            format_version: u32,
        }
        refuse_special_files(folder)?;
        let path = folder.join(Self::NAME);
        let text = read_text(&path)?;
        let Versioned { format_version } = parse_json(&text, &path)?;
        ensure!(
            format_version <= Self::VERSION,
            "{} has format version {format_version}; upgrade latentq to read it",
            path.display()
        );
        let manifest: Self = parse_json(&text, &path)?;
        let blanked = text.replacen(&manifest.checksum, BLANK_CHECKSUM, 1);
        ensure!(
            digest(blanked.as_bytes()) == manifest.checksum,
            "{} does not match its checksum; copy it again",
            path.display()
        );
        for name in manifest.hashes.files.keys() {
            ensure!(stays_inside(name), "{} names `{name}`, which is outside its folder", path.display());
        }
        Ok(manifest)
    }

    /// Writes it with this build's version and a fresh checksum.
    pub fn write(mut self, folder: &Path) -> Result<()> {
        (self.format_version, self.checksum) = (Self::VERSION, BLANK_CHECKSUM.into());
        let text = serde_json::to_string_pretty(&self)? + "\n";
        write_synced(&folder.join(Self::NAME), text.replacen(BLANK_CHECKSUM, &digest(text.as_bytes()), 1).as_bytes())
    }
}

impl Hashes {
    /// Every way in which a folder differs from what was written, tensors first.
    pub fn problems(&self, checkpoint: &Checkpoint) -> Vec<String> {
        let changed =
            |what: &dyn std::fmt::Display| format!("{what} does not match its hash; copy or quantize the model again");
        let mut problems = Vec::new();
        let tensors: Vec<_> = checkpoint.tensors_on_disk().collect();
        let present: HashSet<_> = tensors.iter().map(|tensor| tensor.name()).collect();
        let missing = self.tensors.keys().filter(|name| !present.contains(name.as_str()));
        problems.extend(missing.map(|name| format!("tensor `{name}` is missing")));
        for step in in_steps(tensors.into_iter()) {
            problems.par_extend(step.into_par_iter().filter_map(|tensor| {
                // The verdict is remembered, so whoever checks the numbers next need not read the pages again.
                let _ = tensor.check_finite();
                match self.tensors.get(tensor.name()) {
                    Some(hash) => (hash != tensor.digest()).then(|| changed(tensor)),
                    None => Some(format!("{tensor} is not in {}", Manifest::NAME)),
                }
            }));
            checkpoint.release_pages();
        }
        for (name, header) in checkpoint.headers() {
            if self.headers.get(name) != Some(&digest(header)) {
                problems.push(changed(&format_args!("the header of {name}")));
            }
        }
        for (name, hash) in &self.files {
            match Mapping::open(&checkpoint.folder.join(name)) {
                Ok(file) if digest(file.as_ref()) == *hash => {}
                Ok(_) => problems.push(changed(name)),
                Err(error) => problems.push(format!("{error:#}")),
            }
        }
        problems
    }
}
