//! The reference file: a line that names the format, the hash of the rest, and the source's side in postcard.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use latentq_checkpoint::digest;
use serde::{Deserialize, Serialize};

use super::exam::Exam;
use super::profile::Profile;
use super::sampled::Prediction;
use crate::write_atomically;

const FORMAT: &str = "latentq reference ";
/// Postcard has no field names, so any change to what is stored, or to how it is sampled, needs a new version.
const VERSION: &str = "1\n";

#[derive(Serialize, Deserialize)]
pub struct Reference {
    pub vocabulary: usize,
    pub exam: Exam,
    pub profile: Profile,
    /// At each position of the windows.
    pub predictions: Vec<Prediction>,
    /// At each position of the long sequence.
    pub along: Vec<Prediction>,
}

impl Reference {
    /// Returns the size of the file.
    pub fn write(&self, path: &Path) -> Result<u64> {
        let body = postcard::to_stdvec(self)?;
        let head = [FORMAT, VERSION, &digest(&body)].concat();
        write_atomically(path, &[head.as_bytes(), &body])?;
        Ok((head.len() + body.len()) as u64)
    }

    pub fn read(path: &Path) -> Result<Self> {
        let (name, cannot_read) = (path.display(), || format!("cannot read {}", path.display()));
        let (mut file, mut start, mut rest) = (File::open(path).with_context(cannot_read)?, Vec::new(), Vec::new());
        // The start alone, in case this is some huge weight file.
        (&mut file).take(FORMAT.len() as u64).read_to_end(&mut start).with_context(cannot_read)?;
        ensure!(
            start == FORMAT.as_bytes(),
            "{name} is not a reference file; name a model's folder, or a file from `latentq eval --save-reference`"
        );
        file.read_to_end(&mut rest).with_context(cannot_read)?;
        let rest = rest.strip_prefix(VERSION.as_bytes());
        let rest = rest.with_context(|| format!("{name} is from another version of latentq; save it again"))?;
        let damaged = || format!("{name} is damaged; copy or save it again");
        let body = rest.split_at_checked(digest(&[]).len()).filter(|(hash, body)| digest(body).as_bytes() == *hash);
        postcard::from_bytes(body.with_context(damaged)?.1).with_context(damaged)
    }
}
