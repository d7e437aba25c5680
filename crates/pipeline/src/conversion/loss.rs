//! What a conversion fails to keep.

use std::fmt;

use anyhow::{Result, ensure};
use latentq_codec::{Scalar, Stored};
use rayon::prelude::*;
use serde::Serialize;

/// Weights in one task: they stay in the second-level cache.
const TASK: usize = 1 << 15;
/// A relative error that is some 60,000 times below F32's own.
const NEGLIGIBLE: f64 = 1e-12;

/// The difference between a checkpoint and its conversion.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Loss {
    /// How many weights have another value.
    pub changed_weights: u64,
    /// How many matrices they are in.
    pub changed_matrices: usize,
    /// The greatest norm of a matrix's change, over the norm of that matrix.
    pub worst_relative_error: f64,
    /// That matrix.
    pub worst_matrix: Option<String>,
    /// How many more have, in matrices that change by less than 1e-12 of their norm. That counts as no loss.
    pub vanished_weights: u64,
    /// The tensors that the layout has no place for.
    pub dropped_tensors: Vec<String>,
}

/// Counts and sums of squares over part of a matrix.
#[derive(Default)]
struct Tally {
    changed: u64,
    error: f64,
    energy: f64,
}

impl Tally {
    fn of(before: &[f32], after: &[f32]) -> Self {
        // Sixteen sums at a time vectorize. Squares are taken in F64, where the least weights do not vanish.
        let (mut error, mut energy) = ([0.0; 16], [0.0; 16]);
        for (before, after) in before.chunks(16).zip(after.chunks(16)) {
            for (((error, energy), &before), &after) in error.iter_mut().zip(&mut energy).zip(before).zip(after) {
                *error += f64::from(before - after).powi(2);
                *energy += f64::from(before).powi(2);
            }
        }
        let changed = before.iter().zip(after).filter(|(before, after)| before != after).count() as u64;
        Self { changed, error: error.iter().sum(), energy: energy.iter().sum() }
    }

    fn total(module: &str, tallies: Vec<Self>) -> Result<Loss> {
        let changed_weights = tallies.iter().map(|tally| tally.changed).sum();
        if changed_weights == 0 {
            return Ok(Loss::default());
        }
        let sum = |part: fn(&Self) -> f64| tallies.iter().map(part).sum::<f64>();
        let worst_relative_error = (sum(|tally| tally.error) / sum(|tally| tally.energy)).sqrt();
        ensure!(worst_relative_error.is_finite(), "`{module}` overflows in the new layout; check its scales");
        Ok(Loss {
            changed_weights,
            changed_matrices: 1,
            worst_relative_error,
            worst_matrix: Some(module.into()),
            ..Loss::default()
        })
    }
}

impl Loss {
    /// The change from one form of a matrix to another.
    pub(super) fn between(module: &str, before: Stored, after: Stored, columns: usize) -> Result<Self> {
        let (rows, band) = (before.size() / columns, TASK.div_ceil(columns));
        let tally = |start: usize| {
            let [before, after] =
                [before, after].map(|stored| stored.rows(start..rows.min(start + band), columns).to_vec());
            Tally::of(&before, &after)
        };
        Tally::total(module, (0..rows).into_par_iter().step_by(band).map(tally).collect())
    }

    /// Fills `out` with a matrix as plain numbers.
    pub(super) fn decode(module: &str, stored: Stored, columns: usize, scalar: Scalar, out: &mut [u8]) -> Result<Self> {
        if let Stored::Plain(own, bytes) = stored
            && own == scalar
        {
            out.copy_from_slice(bytes);
            return Ok(Self::default());
        }
        let (band, row_bytes) = (TASK.div_ceil(columns), columns * scalar.size());
        let tallies = out.par_chunks_mut(band * row_bytes).enumerate().map(|(index, out)| {
            let values = stored.rows(index * band..index * band + out.len() / row_bytes, columns).to_vec();
            out.copy_from_slice(&scalar.encode(&values));
            Tally::of(&values, &scalar.to_vec(out))
        });
        Tally::total(module, tallies.collect())
    }

    /// Sets a matrix's loss aside if no F32 product could show it, as when the scales of dead neurons underflow.
    pub(super) fn unless_negligible(self) -> Self {
        match self.worst_relative_error < NEGLIGIBLE {
            true => Self { vanished_weights: self.changed_weights, ..Self::default() },
            false => self,
        }
    }

    pub(super) fn dropping(mut dropped_tensors: Vec<String>) -> Self {
        dropped_tensors.sort_unstable();
        Self { dropped_tensors, ..Self::default() }
    }

    pub(super) fn add(&mut self, other: Self) {
        self.changed_weights += other.changed_weights;
        self.vanished_weights += other.vanished_weights;
        self.changed_matrices += other.changed_matrices;
        self.dropped_tensors.extend(other.dropped_tensors);
        if other.worst_relative_error > self.worst_relative_error {
            (self.worst_relative_error, self.worst_matrix) = (other.worst_relative_error, other.worst_matrix);
        }
    }

    /// Whether nothing is lost.
    pub fn is_none(&self) -> bool {
        self.changed_weights == 0 && self.dropped_tensors.is_empty()
    }
}

impl fmt::Display for Loss {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self { changed_weights, changed_matrices, worst_relative_error, .. } = self;
        let changed = self.worst_matrix.as_ref().map(|worst| {
            format!(
                "{changed_weights} weights in {changed_matrices} matrices change, \
                 by a relative error of at most {worst_relative_error:.1e} (`{worst}`)"
            )
        });
        let dropped = self.dropped_tensors.first().zip(self.dropped_tensors.last()).map(|(first, last)| {
            format!("{} tensors are left out (`{first}` to `{last}`)", self.dropped_tensors.len())
        });
        formatter.write_str(&[changed, dropped].into_iter().flatten().collect::<Vec<_>>().join(", and "))
    }
}
