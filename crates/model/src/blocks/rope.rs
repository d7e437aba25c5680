//! Rotary position embeddings.

use std::f32::consts::TAU;
use std::sync::Arc;

use anyhow::{Result, ensure};
use latentq_checkpoint::Config;
use latentq_compute::Tensor;
use rayon::prelude::*;

use crate::cache::Sequences;
use crate::{Id, Run};

/// Half-split rotation of the first dimensions of each head.
#[derive(Clone, Debug)]
pub struct Rope {
    id: Id,
    /// `rope_theta`, from which the frequencies follow before any scaling.
    pub base: f32,
    /// Radians per position, for each pair of dimensions.
    pub frequencies: Vec<f32>,
}

impl Rope {
    /// Reads the rope keys from either place where configs have them.
    pub(crate) fn read(config: &Config, head_width: usize, default_share: f32) -> Result<Self> {
        let sections: Vec<_> =
            ["rope_scaling", "rope_parameters"].iter().filter_map(|key| config.section(key)).collect();
        let holder = |key: &str| sections.iter().find(|section| section.value(key).is_some()).unwrap_or(config);
        let number = |key: &str| holder(key).positive(key);
        let theta = number("rope_theta")?.unwrap_or(10_000.0);
        let span = (head_width as f32 * number("partial_rotary_factor")?.unwrap_or(default_share)) as usize;
        ensure!(
            (2..=head_width).contains(&span) && span.is_multiple_of(2),
            holder("partial_rotary_factor")
                .error("partial_rotary_factor", format!("{span} of {head_width} dimensions cannot rotate in pairs"))
        );
        let mut frequencies: Vec<_> =
            (0..span / 2).map(|pair| theta.powf((2 * pair) as f32 / span as f32).recip()).collect();

        const KIND: &str = "rope_type|type";
        if let Some(scaling) = sections.iter().find(|section| section.value(KIND).is_some())
            && scaling.choice(KIND, &["default", "llama3"])? == "llama3"
        {
            let [factor, low, high, context] =
                ["factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"]
                    .map(|key| scaling.required(key, scaling.positive(key)?));
            let (factor, low, high, context) = (factor?, low?, high?, context?);
            ensure!(low < high, scaling.error("high_freq_factor", "it must be above `low_freq_factor`"));
            for frequency in &mut frequencies {
                let kept = ((context * *frequency / TAU - low) / (high - low)).clamp(0.0, 1.0);
                *frequency = (1.0 - kept) * *frequency / factor + kept * *frequency;
            }
        }
        Ok(Self { id: Id::new(), base: theta, frequencies })
    }

    /// Each position's cosines, then its sines.
    fn table(&self, positions: Vec<usize>) -> Vec<f32> {
        let row = |position: usize| {
            let angles = self.frequencies.iter().map(move |frequency| position as f32 * frequency);
            angles.clone().map(f32::cos).chain(angles.map(f32::sin))
        };
        positions.into_par_iter().with_min_len(256).flat_map_iter(row).collect()
    }

    /// Rotates `[tokens, heads, width]` in place. Sequences that have a past keep their table in `latest`.
    pub(crate) fn apply(
        &self,
        run: &Run,
        x: &mut Tensor,
        sequences: &Sequences,
        latest: &mut Option<Rotations>,
    ) -> Result<()> {
        let Sequences { length, ref pasts } = *sequences;
        let table = match latest {
            _ if pasts.is_empty() => run.constant(self.id, length, || Ok(self.table((0..length).collect())))?,
            Some(latest) if latest.frequencies == self.frequencies => latest.table.clone(),
            _ => {
                let values = self.table(pasts.iter().flat_map(|past| past.tokens..past.tokens + length).collect());
                let table =
                    Arc::new(run.device.upload([1, pasts.len() * length, 2 * self.frequencies.len()], &values)?);
                latest.insert(Rotations { frequencies: self.frequencies.clone(), table }).table.clone()
            }
        };
        run.device.rotate(x.view_mut(), table.view())
    }
}

/// The table for the tokens of one pass, which layers with the same frequencies share.
#[derive(Clone)]
pub(crate) struct Rotations {
    frequencies: Vec<f32>,
    table: Arc<Tensor>,
}
