//! The CUDA sources of latentq. NVRTC compiles each on first use, so they include no toolkit headers.

/// One file of kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Source {
    /// Decoding and encoding stored numbers.
    Codec,
    /// Operations in which each result needs only a few inputs.
    Elementwise,
    /// Operations that reduce, pick or mix whole rows.
    Rows,
    /// Choosing experts, and sorting tokens by them.
    Routing,
    /// The Cholesky factor of a small matrix.
    Factor,
    /// Rounding with error feedback.
    Rounding {
        /// Weights that share a scale.
        block: usize,
        /// Whether the levels are IQ4's, and not a grid's.
        is_uneven: bool,
    },
    /// A causal convolution with this many taps.
    Convolution(usize),
    /// Attention in BF16, for keys and for values of these widths, which are multiples of 16.
    Attention([usize; 2]),
    /// The same for Hopper alone, and for multiples of 64.
    HopperAttention([usize; 2]),
    /// Attention for the latest token of each sequence.
    Latest,
    /// Recurrences.
    Scan {
        /// A multiple of 16 that is at least the width of a key.
        key_width: usize,
        /// Whether products have the accuracy of `f32`, and not of BF16.
        exact: bool,
        /// How many chunks are in shared memory at once.
        stages: usize,
    },
    /// Products with weights as they are stored.
    Stored {
        /// The kernels' name for the type of the elements.
        code: &'static str,
        /// Their number for the type of the scales, of plain weights or of spans.
        scalar: u32,
        /// Whether sixteen bytes of codes have two scales.
        is_fine: bool,
    },
}

macro_rules! files {
    ($($name:literal),+) => {
        concat!($(include_str!(concat!("../cuda/", $name))),+)
    };
}

impl Source {
    /// A complete translation unit.
    pub fn text(self) -> String {
        let widths = |[keys, values]: [usize; 2]| format!("#define KEY_WIDTH {keys}\n#define VALUE_WIDTH {values}\n");
        let (defines, body) = match self {
            Self::Codec => (String::new(), files!("spans.cuh", "codec.cu")),
            Self::Elementwise => (String::new(), files!("elementwise.cu")),
            Self::Rows => (String::new(), files!("rows.cu")),
            Self::Routing => (String::new(), files!("routing.cu")),
            Self::Factor => (String::new(), files!("factor.cu")),
            Self::Rounding { block, is_uneven } => {
                (format!("#define BLOCK {block}\n#define UNEVEN {is_uneven}\n"), files!("rounding.cu"))
            }
            Self::Convolution(taps) => (format!("#define TAPS {taps}\n"), files!("convolution.cu")),
            Self::Attention(sizes) => (widths(sizes), files!("attention.cuh", "attention.cu")),
            Self::HopperAttention(sizes) => (widths(sizes), files!("attention.cuh", "attention_hopper.cu")),
            Self::Latest => (String::new(), files!("latest.cu")),
            Self::Scan { key_width, exact, stages } => (
                format!("#define KEY_WIDTH {key_width}\n#define EXACT {}\n#define STAGES {stages}\n", u8::from(exact)),
                files!("scan.cu"),
            ),
            Self::Stored { code, scalar, is_fine } => (
                format!("#define CODE {code}\n#define SCALAR {scalar}\n#define IS_FINE {is_fine}\n"),
                files!("spans.cuh", "stored.cu"),
            ),
        };
        [&defines, files!("common.cuh"), body].concat()
    }
}
