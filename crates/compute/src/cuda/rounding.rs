//! Launches of the solver's rounding kernels.

use anyhow::Result;
use latentq_codec::{Element, MultipleRule, ScaleRule, Search};
use latentq_kernels::Source;

use super::arguments::{ByValue, RawElement, address, blocks, four_per_thread};
use super::gpu::Gpu;
use crate::{Panel, Refinement, View, ViewMut};

/// A thread takes one output, and small blocks spread few outputs over more of the GPU.
const ROUNDING_THREADS: usize = 64;

fn source_of(rounding: latentq_codec::Rounding) -> Source {
    Source::Rounding { block: rounding.block as usize, is_uneven: rounding.is_uneven }
}

impl Gpu {
    pub fn round_panel(&self, panel: Panel) -> Result<()> {
        let ([count, inputs, outputs], block) = (panel.shape(), panel.rounding.block as usize);
        let [weights, carry, rounded, scales, offsets] =
            [&panel.weights, &panel.carry, &panel.rounded, &panel.scales, &panel.offsets].map(ViewMut::raw);
        let (factor, divisors) = (panel.factor.raw_rows(), panel.divisors.raw_rows());
        // The rule that does not apply has no candidates.
        let (floats, multiples) = match panel.rounding.search {
            Search::Floats(rule) => (rule, MultipleRule::default()),
            Search::Multiples(_, rule) => (ScaleRule::default(), rule),
        };
        let (grid, floats, multiples) = (ByValue(panel.rounding.grid), ByValue(floats), ByValue(multiples));
        let config = blocks([outputs.div_ceil(ROUNDING_THREADS), count], [ROUNDING_THREADS, 1], inputs * block);
        self.launch(
            source_of(panel.rounding),
            "round_panel",
            config,
            &[&factor, &divisors, &weights, &carry, &rounded, &scales, &offsets, &grid, &floats, &multiples],
        )
    }

    pub fn refine_panel(&self, panel: Refinement) -> Result<()> {
        let ([count, inputs, outputs], source) = (panel.shape(), source_of(panel.rounding));
        let [hessian, divisors, scales, offsets] =
            [panel.hessian, panel.divisors, panel.scales, panel.offsets].map(|view| view.raw_rows());
        let (moves, errors, rounded, grid) =
            (panel.gradient.raw(), panel.errors.raw(), panel.rounded.raw(), ByValue(panel.rounding.grid));
        let config = blocks([outputs.div_ceil(ROUNDING_THREADS), count], [ROUNDING_THREADS, 1], inputs * 16);
        self.launch(
            source,
            "refine_panel",
            config,
            &[&hessian, &divisors, &scales, &offsets, &moves, &errors, &rounded, &grid],
        )
    }

    pub fn pack(&self, element: Element, values: View, scales: View, divisors: &[f32]) -> Result<Vec<u8>> {
        let (bytes, block) = (values.size() * element.bits() / 8, values.size() / scales.size());
        assert!(scales.is_dense() && block.is_multiple_of(4) && divisors.len() == values.lines());
        let (out, divisors, element) =
            (self.allocate::<u8>(bytes)?, self.upload(divisors)?, ByValue(RawElement::from(element)));
        let config = four_per_thread(values.shape, values);
        self.launch(
            Source::Codec,
            "pack",
            config,
            &[&address(&out), &values.raw(), &scales.raw().data, &address(&divisors), &element, &(block as i32)],
        )?;
        self.download(address(&out), bytes)
    }
}
