//! One stored tensor.

use std::sync::{Arc, OnceLock};

use anyhow::{Result, bail};
use bytes::Bytes;
use latentq_codec::Scalar;
use rayon::prelude::*;
use safetensors::Dtype;

/// Bytes in one parallel task of hashing or scanning.
const TASK: usize = 1 << 20;

/// What a safetensors header says of a tensor.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Spec {
    /// Its full name.
    pub name: String,
    /// The type of its elements.
    pub dtype: Dtype,
    /// Its sizes, outermost first.
    pub shape: Vec<usize>,
}

impl Spec {
    /// The tensor `<module>.<suffix>`.
    pub fn of_module(module: &str, suffix: &str, dtype: Dtype, shape: &[usize]) -> Self {
        Self { name: format!("{module}.{suffix}"), dtype, shape: shape.to_vec() }
    }

    /// Its number of elements.
    pub fn size(&self) -> usize {
        self.shape.iter().product()
    }

    /// The length of its data.
    pub fn bytes(&self) -> u64 {
        self.size() as u64 * self.dtype.bitsize() as u64 / 8
    }
}

/// A tensor in a mapped file or in memory. Its data is not touched until it is asked for.
#[derive(Debug)]
pub struct Tensor {
    /// Its name, type and shape.
    pub spec: Spec,
    /// Its data.
    pub bytes: Bytes,
    /// The path of its file, for messages.
    pub file: Arc<str>,
    /// Its name in the file, where another dialect gives it another.
    stored_name: Option<String>,
    digest: Arc<OnceLock<String>>,
    first_non_finite: OnceLock<Option<usize>>,
}

/// The error for weights that no job can use, however often it tries.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unusable(pub(crate) String);

/// Tensors in runs that keep every thread busy, so that a reader of all of them can release pages in between.
pub fn in_steps<'a>(tensors: impl Iterator<Item = &'a Arc<Tensor>>) -> impl Iterator<Item = Vec<&'a Arc<Tensor>>> {
    let (mut tensors, enough) = (tensors.peekable(), 16 * TASK * rayon::current_num_threads());
    std::iter::from_fn(move || {
        let (mut step, mut bytes) = (Vec::new(), 0);
        while let Some(tensor) = tensors.next_if(|_| bytes < enough) {
            bytes += tensor.bytes.len();
            step.push(tensor);
        }
        Some(step).filter(|step| !step.is_empty())
    })
}

/// The first 128 bits of the BLAKE3 hash, in hexadecimal.
pub fn digest(bytes: &[u8]) -> String {
    let mut hasher = blake3::Hasher::new();
    if bytes.len() > TASK {
        hasher.update_rayon(bytes)
    } else {
        hasher.update(bytes)
    };
    hasher.finalize().to_hex()[..32].to_owned()
}

/// Not `get_or_init`: a rayon thread that waits inside it could steal a task that needs the same cell.
fn remember<T>(cell: &OnceLock<T>, compute: impl FnOnce() -> T) -> &T {
    cell.get().unwrap_or_else(|| {
        let value = compute();
        cell.get_or_init(|| value)
    })
}

/// The safetensors type of a scalar.
pub const fn dtype_of(scalar: Scalar) -> Dtype {
    match scalar {
        Scalar::F32 => Dtype::F32,
        Scalar::F16 => Dtype::F16,
        Scalar::Bf16 => Dtype::BF16,
        Scalar::E4m3 => Dtype::F8_E4M3,
        Scalar::E8m0 => Dtype::U8,
    }
}

impl Tensor {
    pub(crate) fn in_file(spec: Spec, bytes: Bytes, file: Arc<str>) -> Self {
        Self { spec, bytes, file, stored_name: None, digest: Arc::default(), first_non_finite: OnceLock::new() }
    }

    /// The same data under another name and shape.
    pub fn renamed(&self, name: String, shape: &[usize]) -> Self {
        let spec = Spec { name, dtype: self.spec.dtype, shape: shape.to_vec() };
        assert_eq!(spec.bytes(), self.spec.bytes(), "the new shape of {self}");
        Self { digest: self.digest.clone(), ..self.standing_for(spec, self.bytes.clone()) }
    }

    /// A tensor that is derived from this one, which messages name in its place.
    pub(crate) fn standing_for(&self, spec: Spec, bytes: Bytes) -> Self {
        let stored_name = Some(self.stored_name.as_deref().unwrap_or(self.name()).to_owned());
        Self { stored_name, ..Self::in_file(spec, bytes, self.file.clone()) }
    }

    /// A tensor in memory.
    pub fn new(spec: Spec, bytes: Vec<u8>) -> Self {
        assert_eq!(spec.bytes(), bytes.len() as u64, "the data of {}", spec.name);
        Self::in_file(spec, bytes.into(), "the solver's output".into())
    }

    /// Its full name.
    pub fn name(&self) -> &str {
        &self.spec.name
    }

    /// Its type, if that is a floating-point one.
    pub fn scalar(&self) -> Option<Scalar> {
        [Scalar::F32, Scalar::F16, Scalar::Bf16, Scalar::E4m3]
            .into_iter()
            .find(|&scalar| dtype_of(scalar) == self.spec.dtype)
    }

    /// Its type, which must be one that unquantized weights have.
    pub fn weight_scalar(&self) -> Result<Scalar> {
        match self.scalar() {
            Some(scalar) if scalar != Scalar::E4m3 => Ok(scalar),
            _ => bail!("{self} has type {} and no scales; save it as BF16, F16 or F32", self.spec.dtype),
        }
    }

    /// Fails unless it has this shape.
    pub fn expect_shape(&self, shape: &[usize]) -> Result<()> {
        if self.spec.shape != shape {
            bail!(
                "{self} has shape {:?}, but config.json implies {shape:?}; check that both come from one model",
                self.spec.shape
            );
        }
        Ok(())
    }

    /// Its values, which must be finite.
    pub fn values(&self) -> Result<Vec<f32>> {
        self.check_finite()?;
        Ok(self.weight_scalar()?.to_vec(&self.bytes))
    }

    /// The hash of its data.
    pub fn digest(&self) -> &str {
        remember(&self.digest, || digest(&self.bytes)).as_str()
    }

    /// Fails if it holds a NaN or an infinity.
    pub fn check_finite(&self) -> Result<()> {
        // Bytes under this name are E8M0 exponents, which have a NaN too.
        let is_exponents = self.spec.dtype == Dtype::U8 && self.name().ends_with(".weight_scale");
        let Some(scalar) = self.scalar().or(is_exponents.then_some(Scalar::E8m0)) else { return Ok(()) };
        let scan = || {
            let tasks = self.bytes.par_chunks(TASK).enumerate();
            tasks.find_map_first(|(task, bytes)| Some(task * TASK / scalar.size() + scalar.first_non_finite(bytes)?))
        };
        if let Some(index) = remember(&self.first_non_finite, scan) {
            let remedy = "repair the checkpoint or download it again";
            bail!(Unusable(format!("{self} holds a NaN or an infinity at index {index}; {remedy}")));
        }
        Ok(())
    }
}

impl std::fmt::Display for Tensor {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "tensor `{}` in {}", self.stored_name.as_deref().unwrap_or(self.name()), self.file)
    }
}
