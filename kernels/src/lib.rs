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
    /// The Cholesky factor of a small matrix.
    Factor,
    /// Rounding with error feedback, for blocks of this many weights.
    Rounding(usize),
    /// Attention in BF16, for keys and for values of these widths, which are multiples of 16.
    Attention([usize; 2]),
    /// The chunked scan.
    Scan {
        /// A multiple of 16 that is at least the width of a key.
        key_width: usize,
        /// Whether products have the accuracy of `f32`, and not of TF32.
        exact: bool,
    },
}

impl Source {
    /// A complete translation unit.
    pub fn text(self) -> String {
        let (defines, body) = match self {
            Self::Codec => (String::new(), include_str!("../cuda/codec.cu")),
            Self::Elementwise => (String::new(), include_str!("../cuda/elementwise.cu")),
            Self::Rows => (String::new(), include_str!("../cuda/rows.cu")),
            Self::Factor => (String::new(), include_str!("../cuda/factor.cu")),
            Self::Rounding(block) => (format!("#define BLOCK {block}\n"), include_str!("../cuda/rounding.cu")),
            Self::Attention([keys, values]) => (
                format!("#define KEY_WIDTH {keys}\n#define VALUE_WIDTH {values}\n"),
                include_str!("../cuda/attention.cu"),
            ),
            Self::Scan { key_width, exact } => {
                (format!("#define KEY_WIDTH {key_width}\n#define EXACT {exact}\n"), include_str!("../cuda/scan.cu"))
            }
        };
        [&defines, include_str!("../cuda/common.cuh"), body].concat()
    }
}
