//! Choosing a device, and shorthands over its operations.

use std::ops::Deref;
use std::str::FromStr;
use std::sync::Arc;

use anyhow::{Context, Result};
use latentq_codec::{Scalar, Stored};

use crate::cpu::Cpu;
use crate::cuda::Cuda;
use crate::{Backend, Function, Product, Reduction, Shape, Tensor, Update, View, ViewMut};

/// How accurate matrix products are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    /// F32 throughout.
    Exact,
    /// Products read BF16 or TF32 where the hardware is faster so; sums stay F32.
    Fast,
}

/// Which device a user asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceChoice {
    /// The first GPU if it can be used, else the CPU.
    Auto,
    /// The CPU.
    Cpu,
    /// The GPU with this number.
    Cuda(usize),
}

impl FromStr for DeviceChoice {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name.to_ascii_lowercase().as_str() {
            "auto" => Some(Self::Auto),
            "cpu" => Some(Self::Cpu),
            "cuda" => Some(Self::Cuda(0)),
            other => other.strip_prefix("cuda:").and_then(|number| number.parse().ok()).map(Self::Cuda),
        }
        .ok_or_else(|| format!("unknown device `{name}`; use auto, cpu, cuda or cuda:N"))
    }
}

/// A device could not give some memory. It remains usable, so the work may be tried again in smaller parts.
#[derive(Debug, thiserror::Error)]
#[error("{device} has no room for {} MiB more; free its memory, or use fewer or shorter sequences", .bytes >> 20)]
pub struct OutOfMemory {
    /// Which device.
    pub device: String,
    /// What it was asked for.
    pub bytes: usize,
}

#[derive(Clone)]
enum Kind {
    Cpu(Cpu),
    Cuda(Cuda),
}

/// An open device at some precision. Clones share it.
#[derive(Clone)]
pub struct Device {
    kind: Kind,
    /// Why an automatic choice passed the GPU over.
    no_gpu: Option<Arc<str>>,
}

impl Deref for Device {
    type Target = dyn Backend;

    fn deref(&self) -> &Self::Target {
        match &self.kind {
            Kind::Cpu(cpu) => cpu,
            Kind::Cuda(cuda) => cuda,
        }
    }
}

impl Device {
    /// The CPU, using rayon's current thread pool.
    pub fn cpu(precision: Precision) -> Self {
        Self { kind: Kind::Cpu(Cpu::new(precision)), no_gpu: None }
    }

    /// Opens the device that was asked for.
    pub fn open(choice: DeviceChoice, precision: Precision) -> Result<Self> {
        let gpu = |number| Cuda::open(number, precision).map(|cuda| Self { kind: Kind::Cuda(cuda), no_gpu: None });
        match choice {
            DeviceChoice::Cpu => Ok(Self::cpu(precision)),
            DeviceChoice::Cuda(number) => {
                gpu(number).with_context(|| format!("cannot use cuda:{number}; try --device cpu"))
            }
            DeviceChoice::Auto => {
                Ok(gpu(0)
                    .unwrap_or_else(|why| Self { no_gpu: Some(format!("{why:#}").into()), ..Self::cpu(precision) }))
            }
        }
    }

    /// The same device at another precision. Tensors carry over, prepared weights do not.
    pub fn at(&self, precision: Precision) -> Self {
        let kind = match &self.kind {
            Kind::Cpu(cpu) => Kind::Cpu(cpu.at(precision)),
            Kind::Cuda(cuda) => Kind::Cuda(cuda.at(precision)),
        };
        Self { kind, no_gpu: self.no_gpu.clone() }
    }

    /// The same device, set to pass results between operations in BF16 where that is fast and allowed, or not to.
    pub fn narrowing(&self, narrows: bool) -> Self {
        let mut device = self.clone();
        if let Kind::Cuda(cuda) = &mut device.kind {
            cuda.narrows = narrows;
        }
        device
    }

    /// Runs many short operations in a row. On a CPU, no thread sleeps between them.
    pub fn without_pause<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        if self.is_gpu() { work() } else { crate::cpu::with_threads_awake(work) }
    }

    /// The same device, with a [`Backend::working_memory`] of at most `bytes`.
    pub fn limited(&self, bytes: u64) -> Self {
        let mut limited = self.clone();
        let (Kind::Cpu(Cpu { memory, .. }) | Kind::Cuda(Cuda { memory, .. })) = &mut limited.kind;
        *memory = bytes.min(*memory);
        limited
    }

    /// Why an automatic choice took the CPU.
    pub fn why_no_gpu(&self) -> Option<&str> {
        self.no_gpu.as_deref()
    }

    /// Copies values to the device.
    pub fn upload(&self, shape: Shape, values: &[f32]) -> Result<Tensor> {
        self.load(shape, &[Stored::Plain(Scalar::F32, bytemuck::cast_slice(values))])
    }

    /// A function of each value, as a dense tensor.
    pub fn apply(&self, function: Function, x: View) -> Result<Tensor> {
        let mut out = self.blank(x.shape)?;
        self.update(out.view_mut(), Update::Assign, function, x)?;
        Ok(out)
    }

    /// A dense copy.
    pub fn copy(&self, x: View) -> Result<Tensor> {
        self.apply(Function::SAME, x)
    }

    /// `out = x`.
    pub fn assign(&self, out: ViewMut, x: View) -> Result<()> {
        self.update(out, Update::Assign, Function::SAME, x)
    }

    /// `out += factor · x`.
    pub fn add(&self, out: ViewMut, factor: f32, x: View) -> Result<()> {
        self.update(out, Update::Add, Function::Times(factor), x)
    }

    /// `out *= x`, value by value.
    pub fn scale(&self, out: ViewMut, x: View) -> Result<()> {
        self.update(out, Update::Multiply, Function::SAME, x)
    }

    /// The matrix products `a · b`, as a new tensor.
    pub fn product(&self, a: View, b: View, product: Product) -> Result<Tensor> {
        let mut out = self.blank([a.shape[0].max(b.shape[0]), a.shape[1], b.width()])?;
        self.multiply(out.view_mut(), a, b, product)?;
        Ok(out)
    }

    /// The sum of all squares.
    pub fn energy(&self, x: View) -> Result<f64> {
        Ok(self.reduce(x, Reduction::Energy)?.into_iter().map(f64::from).sum())
    }
}
