//! Matrices of activations on the disk. They are read, not mapped, so they never count as this process's memory.

use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use latentq_compute::{Device, Tensor, View};
use positioned_io::{ReadAt, WriteAt};

/// `[1, rows, width]` in a file that has no name, and so is gone however the process ends.
pub struct Spill {
    file: File,
    width: usize,
    folder: PathBuf,
}

fn cannot_spill(folder: &Path) -> String {
    format!("cannot keep activations in {}; free some space, or set --spill-folder", folder.display())
}

impl Spill {
    pub fn new(folder: &Path, width: usize) -> Result<Self> {
        Ok(Self {
            file: tempfile::tempfile_in(folder).with_context(|| cannot_spill(folder))?,
            width,
            folder: folder.into(),
        })
    }

    pub fn width(&self) -> usize {
        self.width
    }

    fn offset(&self, row: usize) -> u64 {
        (row * self.width * size_of::<f32>()) as u64
    }

    pub fn write(&mut self, device: &Device, first_row: usize, rows: View) -> Result<()> {
        let (offset, values) = (self.offset(first_row), device.download(rows)?);
        self.file.write_all_at(offset, bytemuck::cast_slice(&values)).with_context(|| cannot_spill(&self.folder))
    }

    /// Some runs of rows, end to end.
    pub fn read(&self, device: &Device, runs: &[Range<usize>]) -> Result<Tensor> {
        let rows = runs.iter().map(Range::len).sum();
        let mut values = vec![0.0; rows * self.width];
        let mut rest = values.as_mut_slice();
        for run in runs {
            let part = rest.split_off_mut(..run.len() * self.width).expect("counted above");
            self.file
                .read_exact_at(self.offset(run.start), bytemuck::cast_slice_mut(part))
                .with_context(|| cannot_spill(&self.folder))?;
        }
        device.upload([1, rows, self.width], &values)
    }
}

/// A row for each token, on the device or on the disk.
pub enum TokenRows {
    Resident(Tensor),
    Spilled(Spill),
}

impl TokenRows {
    pub fn new(device: &Device, [tokens, width]: [usize; 2], spill_folder: Option<&Path>) -> Result<Self> {
        match spill_folder {
            Some(folder) => Spill::new(folder, width).map(Self::Spilled),
            None => device.blank([1, tokens, width]).map(Self::Resident),
        }
    }

    pub fn width(&self) -> usize {
        match self {
            Self::Resident(all) => all.width(),
            Self::Spilled(spill) => spill.width(),
        }
    }

    pub fn write(&mut self, device: &Device, first_token: usize, rows: View) -> Result<()> {
        match self {
            Self::Resident(all) => device.assign(all.view_mut().rows(first_token..first_token + rows.lines()), rows),
            Self::Spilled(spill) => spill.write(device, first_token, rows),
        }
    }

    /// Gives `work` a `[1, rows, width]` matrix, and for each of `tokens` its row there.
    pub fn pick<T>(&self, device: &Device, tokens: &[u32], work: impl FnOnce(View, &[u32]) -> Result<T>) -> Result<T> {
        match self {
            Self::Resident(all) => work(all.view(), tokens),
            Self::Spilled(spill) => {
                let mut distinct = tokens.to_vec();
                distinct.sort_unstable();
                distinct.dedup();
                let runs =
                    distinct.chunk_by(|a, b| a + 1 == *b).map(|run| run[0] as usize..run[0] as usize + run.len());
                let rows = tokens.iter().map(|token| distinct.partition_point(|other| other < token) as u32);
                work(spill.read(device, &runs.collect::<Vec<_>>())?.view(), &rows.collect::<Vec<_>>())
            }
        }
    }
}
