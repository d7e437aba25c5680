//! Weights on the GPU as a checkpoint stores them, and the kernels that read them so.

use anyhow::Result;
use cudarc::driver::CudaSlice;
use latentq_codec::{Element, Layout, Scalar, Stored};
use latentq_kernels::Source;

use super::arguments::{ByValue, RawRoutes, address, blocks, four_per_thread, volume};
use super::gpu::Gpu;
use crate::tensor::Storage;
use crate::{Shape, Tensor, View, Weights};

/// Rows of activations that share one reading of the weights.
pub const GROUP: usize = 8;

/// The kernels' `Stack`.
#[derive(Clone, Copy)]
#[repr(C)]
struct RawStack {
    codes: u64,
    scales: u64,
    factors: u64,
    sizes: [i32; 4],
}

enum Form {
    Plain(Scalar),
    Packed { layout: Layout, scales: CudaSlice<u8>, factors: CudaSlice<f32> },
}

/// Matrices of one shape and one format, end to end.
pub struct Stack {
    shape: Shape,
    codes: CudaSlice<u8>,
    form: Form,
}

/// The kernels' names for a layout's elements, and for its scales or its type of span.
fn names_of(layout: Layout) -> (&'static str, u32) {
    let code = match layout.element {
        Element::E2m1 => "E2M1_CODES",
        Element::E4m3 => "E4M3_CODES",
        Element::Int4 => "INT4_CODES",
        Element::Int8 => "INT8_CODES",
        Element::Spans(kind) => return ("SPANS", kind as u32),
    };
    (code, layout.scale as u32)
}

impl From<Stack> for Weights {
    fn from(stack: Stack) -> Self {
        Self { shape: stack.shape, form: Box::new(stack) }
    }
}

impl Stack {
    pub fn of(weights: &Weights) -> &Self {
        weights.form.downcast_ref().expect("weights on the GPU")
    }

    pub fn from_tensor(tensor: Tensor) -> Self {
        assert!(tensor.is_dense() && tensor.offset == 0);
        let Storage::Cuda { memory, is_narrow } = tensor.storage else { panic!("a CPU tensor was given to the GPU") };
        Self {
            shape: tensor.shape,
            codes: memory,
            form: Form::Plain(if is_narrow { Scalar::Bf16 } else { Scalar::F32 }),
        }
    }

    /// Gives nothing unless all pieces have one format, with blocks of whole fours.
    pub fn upload(gpu: &Gpu, shape: Shape, pieces: &[Stored]) -> Result<Option<Self>> {
        assert_eq!(pieces.iter().map(Stored::size).sum::<usize>(), shape.iter().product::<usize>());
        let (mut codes, mut scales, mut factors) = (Vec::new(), Vec::new(), Vec::new());
        for piece in pieces {
            match (*piece, pieces[0]) {
                (Stored::Plain(scalar, bytes), Stored::Plain(first, _)) if scalar == first => codes.push(bytes),
                (
                    Stored::Packed { layout, codes: own_codes, scales: own_scales, divisor },
                    Stored::Packed { layout: first, .. },
                ) if layout == first && layout.block.is_multiple_of(4) => {
                    codes.push(own_codes);
                    scales.push(own_scales);
                    factors.resize(factors.len() + piece.size() / shape[2], divisor.recip());
                }
                _ => return Ok(None),
            }
        }
        let form = match pieces[0] {
            Stored::Plain(scalar, _) => Form::Plain(scalar),
            Stored::Packed { layout, .. } => {
                Form::Packed { layout, scales: gpu.upload_joined(scales.into_iter())?, factors: gpu.upload(&factors)? }
            }
        };
        Ok(Some(Self { shape, codes: gpu.upload_joined(codes.into_iter())?, form }))
    }

    /// Where its values are, if cuBLAS can read them as BF16 or as F32.
    pub fn plain(&self, is_narrow: bool) -> Option<u64> {
        let wanted = if is_narrow { Scalar::Bf16 } else { Scalar::F32 };
        matches!(self.form, Form::Plain(scalar) if scalar == wanted).then(|| address(&self.codes))
    }

    fn source_and_raw(&self) -> (Source, ByValue<RawStack>) {
        let [_, outputs, inputs] = self.shape;
        let ((code, scalar), block, scales, factors, is_fine) = match &self.form {
            Form::Plain(scalar) => (("PLAIN", *scalar as u32), inputs, 0, 0, false),
            Form::Packed { layout, scales, factors } => {
                let is_fine = layout.block == 16 && layout.element.bits() == 4;
                (names_of(*layout), layout.block, address(scales), address(factors), is_fine)
            }
        };
        let sizes = [outputs, inputs, block, inputs / block].map(|size| size as i32);
        let source = Source::Stored { code, scalar, is_fine };
        (source, ByValue(RawStack { codes: address(&self.codes), scales, factors, sizes }))
    }

    /// Fills `out` with all rows, or with those in the list at `picks`, times `factor`.
    pub fn expand(&self, gpu: &Gpu, out: Tensor, picks: u64, factor: f32) -> Result<Tensor> {
        let ((source, raw), config) = (self.source_and_raw(), four_per_thread(out.shape, out.view()));
        gpu.launch(source, "expand", config, &[&out.raw(), &raw, &picks, &factor])?;
        Ok(out)
    }

    /// The loads of 64 bytes in a row, and the shift from a column to its block, if the tensor cores can read it.
    fn tiling(&self) -> Option<(usize, i32)> {
        let (inputs, (bits, block)) = match self.form {
            Form::Plain(scalar) => (self.shape[2], (scalar == Scalar::Bf16).then_some((16, self.shape[2]))?),
            Form::Packed { layout: Layout { element: Element::Spans(_), .. }, .. } => return None,
            Form::Packed { layout, .. } => (self.shape[2], (layout.element.bits(), layout.block)),
        };
        let suits = (inputs * bits).is_multiple_of(512) && (block == inputs || block >= 16 && block.is_power_of_two());
        suits.then(|| (inputs * bits / 512, block.next_power_of_two().ilog2() as i32))
    }

    pub fn suits_tensor_cores(&self) -> bool {
        self.tiling().is_some()
    }

    /// Decodes and multiplies in one kernel, reading the weights once for every [`GROUP`] routes to them.
    pub fn multiply(&self, gpu: &Gpu, out: &Tensor, x: View, routes: RawRoutes, on_tensor_cores: bool) -> Result<()> {
        let ((source, raw), outputs) = (self.source_and_raw(), self.shape[1]);
        let groups = if routes.experts == 0 { (routes.count as usize).div_ceil(GROUP) } else { routes.count as usize };
        let (out, x, is_routed, routes) = (out.raw(), x.raw(), routes.experts != 0, ByValue(routes));
        let Some((steps, shift)) = self.tiling().filter(|_| on_tensor_cores) else {
            let config = blocks([groups, outputs.div_ceil(8).min(32_768)], [32, 8], 0);
            return gpu.launch(source, "multiply_rows", config, &[&out, &x, &raw, &routes]);
        };
        // Few outputs would leave most of the GPU idle, so then warps divide the inputs, as they do long rows.
        let (tiles, wanted) = (outputs.div_ceil(16), 32 * gpu.processors);
        let splits =
            wanted.div_ceil(groups * tiles).max((steps / 8).min(2)).min(steps.div_ceil(2)).next_power_of_two().min(8);
        // Short rows go two tiles to a warp, which halves the search for routes.
        let (together, turns) = ((4 / splits).max(1), if steps <= 8 && groups * tiles > 4 * wanted { 2 } else { 1 });
        let config = volume([groups, tiles.div_ceil(together * turns).min(32_768), 1], [32, splits, together]);
        let name = if is_routed { "multiply_experts" } else { "multiply_tiles" };
        gpu.launch(source, name, config, &[&out, &x, &raw, &routes, &shift])
    }
}
