//! What the targets share. Each gives its input to the public readers, which may refuse it but never panic or hang.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use anyhow::Result;
use latentq_compute::{Device, Precision};
use latentq_pipeline::{Events, Subject, inspect, logits};
use tempfile::TempDir;

/// The byte that weights are made of: a small positive number in every type.
pub const FILLER: u8 = 0x3c;
/// Tensors that a target makes up take no more than this in all.
pub const MAX_DATA: usize = 1 << 20;

static SCRATCH: LazyLock<TempDir> = LazyLock::new(|| TempDir::new().unwrap());

/// A path in the repository.
pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

/// Writes a file in the scratch folder.
pub fn write(name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
    let path = SCRATCH.path().join(name);
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(&path, contents).unwrap();
    path
}

/// The parts of an input, which are text with zeros between.
pub fn parts<const N: usize>(input: &[u8]) -> Option<[&str; N]> {
    str::from_utf8(input).ok()?.split('\0').collect::<Vec<_>>().try_into().ok()
}

/// A line of the form `NAME TYPE SIZE...`.
pub fn tensor_line(line: &str) -> Option<(&str, &str, Vec<usize>)> {
    let mut words = line.split(' ');
    Some((words.next()?, words.next()?, words.map(|size| size.parse().ok()).collect::<Option<_>>()?))
}

/// Does with a checkpoint what the commands do.
pub fn exercise(path: &Path) -> Result<()> {
    let subject = Subject::open(path)?;
    inspect(&subject);
    let _ = subject.verdicts(path, 2);
    let inventory = subject.inventory();
    for matrix in inventory.carried().flatten().chain(inventory.units.iter().map(|unit| unit.first().clone())) {
        assert_eq!(matrix.weights()?.stored().to_vec().len(), matrix.size());
    }
    if let Some(model) = subject.model() {
        logits(model, &Device::cpu(Precision::Exact), &[0, 1], Events::SILENT)?;
    }
    Ok(())
}
