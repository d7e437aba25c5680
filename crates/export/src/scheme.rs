//! How a module is quantized, as far as a config says.

use latentq_checkpoint::{Grain, Matrix};
use latentq_codec::{Element, Format, Layout, Scalar};

/// How engines round a module's inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Inputs {
    /// They do not.
    Plain,
    /// To the weights' own type, under a stored scale.
    Static,
    /// To this type, under scales that they find as they run.
    Dynamic(Element),
}

/// What all modules of one config group share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Scheme {
    /// The type of the weights.
    pub element: Element,
    /// Which of them share a scale.
    pub grain: Grain,
    /// The type of the scales, where that is one byte and not any float.
    pub scale: Option<Scalar>,
    /// Whether integers count from a stored zero point.
    pub zero_points: bool,
    /// Whether integers are a signed byte each, and not packed into words.
    pub signed_bytes: bool,
    /// How inputs are rounded.
    pub inputs: Inputs,
}

impl Scheme {
    /// Symmetric weights, packed, with plain inputs.
    pub(crate) const fn weights(element: Element, grain: Grain, scale: Option<Scalar>) -> Self {
        Self { element, grain, scale, zero_points: false, signed_bytes: false, inputs: Inputs::Plain }
    }

    /// The scheme of weights with this layout.
    pub fn new(layout: Layout, rounds_inputs: bool) -> Self {
        let weights =
            Self::weights(layout.element, Grain::of(layout), Some(layout.scale).filter(|scale| scale.size() == 1));
        weights.with_inputs(if rounds_inputs { Inputs::Static } else { Inputs::Plain })
    }

    /// What a matrix's tensors say of its scheme, if it is quantized. Dynamic inputs leave no trace in them.
    pub fn of(matrix: &Matrix) -> Option<Self> {
        Some(Self {
            grain: matrix.grain()?,
            zero_points: matrix.has_zero_points(),
            signed_bytes: matrix.has_signed_bytes(),
            ..Self::new(matrix.layout()?, matrix.input_scale().is_some())
        })
    }

    /// The same weights with other inputs.
    pub const fn with_inputs(self, inputs: Inputs) -> Self {
        Self { inputs, ..self }
    }

    /// Whether it has a global scale.
    pub fn is_nvfp4(self) -> bool {
        self.scale == Some(Scalar::E4m3)
    }

    /// The one of our formats that engines treat most alike.
    pub fn nearest_format(self) -> Format {
        match (self.element, self.grain) {
            (Element::E2m1, _) if self.is_nvfp4() => Format::Nvfp4,
            (Element::E2m1, _) => Format::Mxfp4,
            (Element::E4m3, _) => Format::Fp8,
            (Element::Int8 | Element::Spans(_), _) => Format::Int8,
            (Element::Int4, Grain::Group(32)) => Format::Int4G32,
            (Element::Int4, Grain::Group(64)) => Format::Int4G64,
            (Element::Int4, _) => Format::Int4G128,
        }
    }

    /// Whether a loader that expects this scheme finds the tensors that it needs in `matrix`, and no others.
    pub(crate) fn describes(self, matrix: &Matrix) -> bool {
        let essentials = |scheme: Self| {
            let grain = if scheme.grain == Grain::Group(matrix.columns) { Grain::Row } else { scheme.grain };
            Self {
                grain,
                ..scheme.with_inputs(if scheme.inputs == Inputs::Static { Inputs::Static } else { Inputs::Plain })
            }
        };
        Self::of(matrix).map(essentials) == Some(essentials(self))
    }
}
