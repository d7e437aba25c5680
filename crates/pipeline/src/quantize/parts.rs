//! Units that a task has solved, each in a file of its own until the output is assembled.
//!
//! Tasks do not write into the output, since a network file system may lose writes from two machines to one page.

use std::fs::{self, File};
use std::io::{BufReader, BufWriter, Read, Write};

use anyhow::{Context, Result, ensure};
use latentq_checkpoint::{Dtype, Spec, Tensor, digest};
use latentq_model::Unit;

use super::work::{Receipt, Work, file_of};
use super::writing::{Parcel, Sink};
use crate::host::files::allocated;
use crate::solver::UnitFormat;

const PARTS: &str = "parts";

/// Stores the units of one task, one after the other.
pub struct PartWriter<'a> {
    work: &'a Work,
    task: usize,
    file: Option<BufWriter<File>>,
    tensors: Vec<(String, usize)>,
    digests: String,
}

impl<'a> PartWriter<'a> {
    pub fn new(work: &'a Work, task: usize) -> Self {
        Self { work, task, file: None, tensors: Vec::new(), digests: String::new() }
    }

    pub fn take(&mut self, parcel: Parcel) -> Result<()> {
        let folder = self.work.path(PARTS);
        self.store(parcel).with_context(|| format!("cannot write in {}; check the free space", folder.display()))
    }

    fn store(&mut self, parcel: Parcel) -> Result<()> {
        let unfinished = self.work.path(&format!("{PARTS}/task-{}.unfinished", self.task));
        let mut file = match self.file.take() {
            Some(file) => file,
            None => BufWriter::new(fs::create_dir_all(self.work.path(PARTS)).and_then(|()| File::create(&unfinished))?),
        };
        match parcel {
            Parcel::Tensors(tensors) => {
                for tensor in tensors {
                    file.write_all(&tensor.bytes)?;
                    self.tensors.push((tensor.name().into(), tensor.bytes.len()));
                    self.digests += tensor.digest();
                }
                self.file = Some(file);
                Ok(())
            }
            Parcel::End(rounded) => {
                file.into_inner()?.sync_all()?;
                fs::rename(unfinished, self.work.path(&file_of(PARTS, &rounded.unit, "bin")))?;
                self.work.log(&format!("Solved {} as {}", rounded.unit, rounded.format));
                let (name, hash) =
                    (file_of(PARTS, &rounded.unit, "json"), digest(std::mem::take(&mut self.digests).as_bytes()));
                self.work.save(&name, &Receipt { rounded, tensors: std::mem::take(&mut self.tensors), hash })
            }
        }
    }
}

/// A unit that some task says it has solved.
pub struct Part<'a> {
    work: &'a Work,
    receipt: Receipt,
}

impl<'a> Part<'a> {
    /// What all parts take on the disk.
    pub fn bytes_in(work: &Work) -> u64 {
        allocated(&work.path(PARTS))
    }

    pub fn find(work: &'a Work, unit: &Unit, format: UnitFormat) -> Option<Self> {
        let receipt: Receipt = work.load(&file_of(PARTS, &unit.name, "json"))?;
        (receipt.rounded.unit == unit.name && receipt.rounded.format == format.to_string())
            .then_some(Self { work, receipt })
    }

    /// Hands its tensors over, and its end only if they are what the task wrote.
    pub fn deliver(&self, sink: Sink) -> Result<()> {
        let Receipt { rounded, tensors, hash } = &self.receipt;
        let path = self.work.path(&file_of(PARTS, &rounded.unit, "bin"));
        let damaged = || format!("{}, which holds {}, is damaged; run its task again", path.display(), rounded.unit);
        let (mut file, mut digests) = (BufReader::new(File::open(&path).with_context(damaged)?), String::new());
        let total = tensors.iter().try_fold(0usize, |total, (_, bytes)| total.checked_add(*bytes));
        ensure!(total == Some(file.get_ref().metadata()?.len() as usize), damaged());
        for (name, length) in tensors {
            let mut bytes = vec![0; *length];
            file.read_exact(&mut bytes).with_context(damaged)?;
            let tensor = Tensor::new(Spec { name: name.clone(), dtype: Dtype::U8, shape: vec![*length] }, bytes);
            digests += tensor.digest();
            sink(Parcel::Tensors(vec![tensor]))?;
        }
        ensure!(digest(digests.as_bytes()) == *hash, damaged());
        sink(Parcel::End(rounded.clone()))
    }

    pub fn is_intact(&self) -> bool {
        self.deliver(&|_| Ok(())).is_ok()
    }
}
