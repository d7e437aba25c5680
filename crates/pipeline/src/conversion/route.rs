//! How one matrix gets into a safetensors layout.

use anyhow::Result;
use latentq_checkpoint::dialect::layout_specs;
use latentq_checkpoint::{Grain, Matrix, Spec, Tensor, Weights, dtype_of, packed_tensors};
use latentq_codec::recast::{mxfp4_to_nvfp4, to_int8};
use latentq_codec::{Element, Format, Layout as Rows, Packed, Scalar, Stored};
use latentq_export::{Declaration, Inputs, Scheme, modelopt};
use latentq_model::Inventory;

use super::{ConversionOptions, Layout, Loss};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Route {
    /// Its tensors stay as they are.
    Copy,
    /// Its codes move into this layout.
    Repack(Rows),
    /// It is MXFP4, and becomes NVFP4.
    Recast,
    /// It becomes plain numbers.
    Decode(Scalar),
}

/// Chooses routes.
pub struct Router<'a> {
    options: &'a ConversionOptions,
    declaration: Declaration,
    /// The type of the model's plain weights.
    pub model: Scalar,
}

impl<'a> Router<'a> {
    pub fn new(inventory: &Inventory, options: &'a ConversionOptions) -> Result<Self> {
        Ok(Self { options, declaration: Declaration::read(inventory)?, model: inventory.scalar() })
    }

    /// What a plain tensor of this type becomes. Those that are wider than the model's own type are so on purpose.
    pub fn plain(&self, scalar: Scalar) -> Scalar {
        if self.options.to == Layout::Bf16 && scalar == self.model { Scalar::Bf16 } else { scalar }
    }

    /// A matrix's route, and the scheme that it ends in.
    pub fn route(&self, matrix: &Matrix) -> (Route, Option<Scheme>) {
        let (to, decoded) = (self.options.to, (Route::Decode(self.plain(self.model)), None));
        let (Some(scheme), Some(layout)) = (self.declaration.scheme_of(matrix), matrix.layout()) else {
            // No layout of safetensors has spans.
            let Some((own, wanted)) = matrix.scalar().map(|own| (own, self.plain(own))) else { return decoded };
            return (if own == wanted && matrix.is_copyable() { Route::Copy } else { Route::Decode(wanted) }, None);
        };
        let is_grouped = matches!(scheme.grain, Grain::Group(_));
        let repack = |layout| (Route::Repack(layout), Scheme::new(layout, false));
        let integers = Rows { scale: self.model, ..layout };
        let (route, scheme) = match (to, layout.element) {
            (Layout::Bf16, _) => return decoded,
            _ if Format::of_layout(layout) == Some(Format::Mxfp4)
                && (to == Layout::Modelopt || self.options.format.is_some()) =>
            {
                (Route::Recast, Scheme::new(Format::Nvfp4.layout(matrix.columns, self.model), false))
            }
            // ModelOpt has no integers of 4 bits without AWQ's own scales.
            (Layout::Modelopt, Element::Int4) if is_grouped => repack(Rows { element: Element::Int8, ..integers }),
            (Layout::CompressedTensors, _) if scheme.signed_bytes && scheme.inputs == Inputs::Plain => repack(layout),
            _ if matrix.is_copyable() => (Route::Copy, scheme),
            (_, element) => repack(if element.is_integer() { integers } else { layout }),
        };
        match to {
            Layout::Modelopt => modelopt::algorithm(scheme).map_or(decoded, |(_, scheme)| (route, Some(scheme))),
            _ => (route, Some(scheme)),
        }
    }

    /// Whether engines will round the matrix's inputs otherwise than they did.
    pub fn changes_inputs(&self, matrix: &Matrix) -> bool {
        let inputs = |scheme: Option<Scheme>| scheme.map_or(Inputs::Plain, |scheme| scheme.inputs);
        inputs(self.declaration.scheme_of(matrix)) != inputs(self.route(matrix).1)
    }

    /// The tensors of a matrix that is copied. A scale for inputs stays only where the new scheme has one.
    fn copied<'m>(&self, matrix: &'m Matrix) -> impl Iterator<Item = &'m Tensor> {
        let unwanted = self.dropped_input_scale(matrix).map(Tensor::name);
        matrix.tensors().map(AsRef::as_ref).filter(move |tensor| Some(tensor.name()) != unwanted)
    }

    pub fn dropped_input_scale<'m>(&self, matrix: &'m Matrix) -> Option<&'m Tensor> {
        matrix.input_scale().filter(|_| self.changes_inputs(matrix)).map(AsRef::as_ref)
    }

    /// What [`Router::convert`] makes of a matrix, in the compressed-tensors layout.
    pub fn specs(&self, matrix: &Matrix) -> Vec<Spec> {
        let Matrix { module, rows, columns, .. } = matrix;
        match self.route(matrix).0 {
            Route::Copy => self.copied(matrix).map(|tensor| tensor.spec.clone()).collect(),
            Route::Repack(layout) => layout_specs(module, *rows, layout),
            Route::Recast => layout_specs(module, *rows, Format::Nvfp4.layout(*columns, self.model)),
            Route::Decode(scalar) => vec![Spec::of_module(module, "weight", dtype_of(scalar), &[*rows, *columns])],
        }
    }

    /// Converts matrices that are fused, and gives `emit` each of their tensors.
    pub fn convert(&self, group: &[Matrix], emit: impl Fn(&Matrix, &Tensor) -> Result<()>) -> Result<Loss> {
        let (mut loss, mut narrow) = (Loss::default(), Vec::new());
        let emit_packed = |matrix: &Matrix, before: Stored, packed: Packed, is_exact: bool| {
            let lost = (!is_exact).then(|| Loss::between(&matrix.module, before, packed.stored(), matrix.columns));
            packed_tensors(&matrix.module, packed).iter().try_for_each(|tensor| emit(matrix, tensor))?;
            lost.unwrap_or_else(|| Ok(Loss::default()))
        };
        for matrix in group {
            match self.route(matrix).0 {
                Route::Copy => {
                    matrix.divisor().and(matrix.input_divisor())?;
                    self.copied(matrix).try_for_each(|tensor| emit(matrix, tensor))?;
                }
                Route::Repack(layout) => {
                    let weights = matrix.weights()?;
                    let (packed, is_exact) = repack(&weights, layout);
                    loss.add(emit_packed(matrix, weights.stored(), packed, is_exact)?);
                }
                Route::Recast => narrow.push((matrix, matrix.weights()?)),
                Route::Decode(scalar) => {
                    let (spec, mut bytes) = (self.specs(matrix).remove(0), vec![0; matrix.size() * scalar.size()]);
                    loss.add(Loss::decode(
                        &matrix.module,
                        matrix.weights()?.stored(),
                        matrix.columns,
                        scalar,
                        &mut bytes,
                    )?);
                    emit(matrix, &Tensor::new(spec, bytes))?;
                }
            }
        }
        let (recast, is_exact) =
            mxfp4_to_nvfp4(&narrow.iter().map(|(_, weights)| weights.stored()).collect::<Vec<_>>());
        for ((matrix, weights), packed) in narrow.iter().zip(recast) {
            loss.add(emit_packed(matrix, weights.stored(), packed, is_exact)?);
        }
        Ok(loss)
    }
}

/// Quantized weights in a layout with the same blocks, and whether their scales surely kept their values.
fn repack(weights: &Weights, layout: Rows) -> (Packed, bool) {
    let Weights::Packed(own, [codes, scales], divisor) = weights else {
        unreachable!("only quantized weights are repacked")
    };
    let codes = if own.element == layout.element { codes.to_vec() } else { to_int8(weights.stored()).codes };
    let values = own.scale.to_vec(scales);
    let scales = if own.scale == layout.scale { scales.to_vec() } else { layout.scale.encode(&values) };
    let is_exact = layout.scale.to_vec(&scales) == values;
    (Packed { layout, codes, scales, divisor: (layout.scale == Scalar::E4m3).then_some(*divisor) }, is_exact)
}
