//! Rounding with a scale search and no calibration, on the host.

use std::ops::Range;

use anyhow::Result;
use latentq_checkpoint::{Matrix, Weights};
use latentq_codec::simd::{amax, vectorized};
use latentq_codec::{Format, Packed, Scalar, Stored, round_to_nearest};
use latentq_model::Linear;
use rayon::prelude::*;

/// Weights in one task: they stay in the second-level cache.
const TASK: usize = 1 << 15;

fn bands(matrix: &Matrix) -> impl IndexedParallelIterator<Item = Range<usize>> + use<> {
    let (rows, step) = (matrix.rows, TASK.div_ceil(matrix.columns));
    (0..rows).into_par_iter().step_by(step).map(move |start| start..rows.min(start + step))
}

fn row_amax(stored: Stored, columns: usize) -> Vec<f32> {
    let values = stored.to_vec();
    let mut largest = vec![0.0; values.len() / columns];
    vectorized(
        #[inline(always)]
        || {
            for (largest, row) in largest.iter_mut().zip(values.chunks(columns)) {
                *largest = amax(row);
            }
        },
    );
    largest
}

/// Rounds matrices that are fused, and so share a global scale.
pub fn round_group(parts: &[Matrix], format: Format, model: Scalar) -> Result<Vec<Packed>> {
    let weights = parts.iter().map(Matrix::weights).collect::<Result<Vec<_>>>()?;
    let (stored, mut largest) = (weights.iter().map(Weights::stored).collect::<Vec<_>>(), Vec::new());
    for (part, stored) in parts.iter().zip(&stored) {
        match format.has_divisors() {
            true => largest
                .par_extend(bands(part).flat_map_iter(|rows| row_amax(stored.rows(rows, part.columns), part.columns))),
            false => largest.resize(largest.len() + part.rows, 0.0),
        }
    }
    let divisors = format.divisors(&largest, model);
    let mut rest = divisors.as_slice();
    let round = |(part, stored): (&Matrix, Stored)| {
        let divisors = rest.split_off(..part.rows).expect("a divisor for each row");
        let round_band = |rows: Range<usize>| {
            round_to_nearest(format, model, &stored.rows(rows.clone(), part.columns).to_vec(), &divisors[rows])
        };
        let bands: Vec<_> = bands(part).map(round_band).collect();
        let join = |bytes: fn(&Packed) -> &[u8]| bands.iter().map(bytes).collect::<Vec<_>>().concat();
        Packed { codes: join(|band| &band.codes), scales: join(|band| &band.scales), ..bands[0] }
    };
    Ok(parts.iter().zip(stored).map(round).collect())
}

/// The matrices of some experts, rounded, in order.
pub fn round_experts(linear: &Linear, experts: &[usize], format: Format, model: Scalar) -> Result<Vec<Packed>> {
    let groups: Vec<_> =
        experts.par_iter().map(|&expert| round_group(linear.parts_of(expert..expert + 1), format, model)).collect();
    Ok(groups.into_iter().collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
}

/// The squared error of rounding whole rows, over their own energy.
pub fn relative_error(values: &[f32], columns: usize, format: Format, model: Scalar) -> f64 {
    let divisors = format.divisors(&values.chunks(columns).map(amax).collect::<Vec<_>>(), model);
    let rounded = round_to_nearest(format, model, values, &divisors).stored().to_vec();
    let error: f64 = values.iter().zip(rounded).map(|(value, rounded)| f64::from(value - rounded).powi(2)).sum();
    error / values.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().max(f64::MIN_POSITIVE)
}
