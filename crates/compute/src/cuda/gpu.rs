//! An open GPU: its stream, its memory and its loaded kernels.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use cudarc::cublas::CudaBlas;
use cudarc::driver::sys::CUdevice_attribute as Attribute;
use cudarc::driver::{
    self, CudaContext, CudaEvent, CudaFunction, CudaModule, CudaSlice, CudaStream, DeviceRepr, LaunchConfig, sys,
};
use cudarc::nvrtc::Ptx;
use latentq_kernels::Source;
use rayon::prelude::*;

use super::arguments::Argument;
use super::compile;
use super::survey::gpu_requirements;
use super::transfer::Staging;
use crate::tensor::Storage;
use crate::{OutOfMemory, Shape, Tensor};

/// BF16 and TF32 tensor cores start with Ampere.
const LEAST_CAPABILITY: i32 = 80;

#[derive(Default)]
struct Loaded {
    modules: HashMap<Source, Arc<CudaModule>>,
    functions: HashMap<(Source, &'static str), Arc<CudaFunction>>,
}

/// A kernel's name, and an event on either side of it.
type Timing = (&'static str, [CudaEvent; 2]);

pub struct Gpu {
    pub description: String,
    /// The memory that was free when it was opened.
    pub memory: u64,
    pub stream: Arc<CudaStream>,
    pub blas: Mutex<CudaBlas>,
    pub staging: Mutex<Staging>,
    /// Its compute capability, such as 90.
    pub capability: i32,
    pub processors: usize,
    /// The shared memory that a block gets when it asks.
    pub shared_bytes: usize,
    loaded: Mutex<Loaded>,
    /// Kept when `LATENTQ_PROFILE` is set.
    timings: Option<Mutex<Vec<Timing>>>,
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("no panic while the GPU is in use")
}

impl Gpu {
    pub fn open(number: usize) -> Result<Self> {
        let [driver, blas, _] = gpu_requirements();
        ensure!(driver.found, "no NVIDIA driver was found");
        ensure!(blas.found, "cuBLAS was not found; {}", blas.remedy);
        let context = CudaContext::new(number).context("the NVIDIA driver has no such GPU")?;
        let (name, (major, minor)) = (context.name()?, context.compute_capability()?);
        let capability = major * 10 + minor;
        ensure!(capability >= LEAST_CAPABILITY, "{name} is older than Ampere");
        // SAFETY: all work goes through one stream, which orders it. The attribute is a `u64`.
        unsafe {
            context.disable_event_tracking();
            // Freed memory stays in the pool, since asking the driver for it again is slow.
            let (pool, mut keep) = (driver::result::device::get_default_mem_pool(context.cu_device())?, u64::MAX);
            let attribute = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
            driver::result::mem_pool::set_attribute(pool, attribute, (&raw mut keep).cast())?;
        }
        let stream = context.new_stream()?;
        let common =
            || [Source::Codec, Source::Elementwise, Source::Rows, Source::Routing, Source::Factor].into_par_iter();
        let (blas, (staging, compiled)) = rayon::join(
            || CudaBlas::new(stream.clone()),
            || {
                rayon::join(
                    || Staging::new(&context),
                    || common().try_for_each(|source| compile::cached(source, capability).map(drop)),
                )
            },
        );
        compiled?;
        Ok(Self {
            description: format!("cuda:{number} ({name})"),
            memory: context.mem_get_info()?.0 as u64,
            blas: Mutex::new(blas?),
            staging: Mutex::new(staging?),
            processors: context.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
            shared_bytes: context.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)? as usize,
            stream,
            capability,
            loaded: Mutex::default(),
            timings: std::env::var_os("LATENTQ_PROFILE").map(|_| Mutex::default()),
        })
    }

    /// Memory that the caller will overwrite.
    pub fn allocate<T: DeviceRepr>(&self, count: usize) -> Result<CudaSlice<T>> {
        // SAFETY: the types that are stored here are valid with any bits.
        unsafe { self.stream.alloc(count.max(1)) }.map_err(|error| match error.0 {
            sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
                OutOfMemory { device: self.description.clone(), bytes: count * size_of::<T>() }.into()
            }
            _ => anyhow::Error::new(error).context(format!("{} failed", self.description)),
        })
    }

    pub fn blank(&self, shape: Shape) -> Result<Tensor> {
        self.blank_of(shape, false)
    }

    pub fn blank_of(&self, shape: Shape, is_narrow: bool) -> Result<Tensor> {
        let memory = self.allocate(shape.iter().product::<usize>() * if is_narrow { 2 } else { 4 })?;
        Ok(Tensor::new(Storage::Cuda { memory, is_narrow }, shape))
    }

    fn function(&self, source: Source, name: &'static str) -> Result<Arc<CudaFunction>> {
        let mut loaded = lock(&self.loaded);
        if let Some(function) = loaded.functions.get(&(source, name)) {
            return Ok(function.clone());
        }
        if let Entry::Vacant(module) = loaded.modules.entry(source) {
            module.insert(
                self.stream.context().load_module(Ptx::from_binary(compile::cached(source, self.capability)?))?,
            );
        }
        let function = Arc::new(loaded.modules[&source].load_function(name)?);
        let attribute = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        function.set_attribute(attribute, self.shared_bytes as i32 - function.shared_size_bytes()?)?;
        loaded.functions.insert((source, name), function.clone());
        Ok(function)
    }

    /// Queues a kernel. `arguments` must match its signature, and cover all the memory that it touches.
    pub fn launch(
        &self,
        source: Source,
        name: &'static str,
        config: LaunchConfig,
        arguments: &[&dyn Argument],
    ) -> Result<()> {
        let function = self.function(source, name)?;
        let mut builder = self.stream.launch_builder(&function);
        arguments.iter().for_each(|argument| argument.push_to(&mut builder));
        // SAFETY: callers are in this module tree, check shapes first, and are tested under compute-sanitizer.
        self.timed(name, || Ok(unsafe { builder.launch(config) }.map(drop)?))
    }

    /// Runs `work`, which queues something, and names it in errors and timings.
    pub fn timed<T>(&self, name: &'static str, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.stream.context().bind_to_thread()?;
        let failed = || format!("`{name}` failed on {}", self.description);
        let Some(timings) = &self.timings else { return work().with_context(failed) };
        let mark = || self.stream.record_event(Some(sys::CUevent_flags::CU_EVENT_DEFAULT));
        let (start, result) = (mark()?, work().with_context(failed)?);
        let end = mark()?;
        lock(timings).push((name, [start, end]));
        Ok(result)
    }

    /// Since the last call.
    pub fn timings(&self) -> Vec<(&'static str, usize, Duration)> {
        let mut totals = BTreeMap::<_, (usize, Duration)>::new();
        for (name, [start, end]) in self.timings.iter().flat_map(|timings| std::mem::take(&mut *lock(timings))) {
            let (calls, time) = totals.entry(name).or_default();
            *calls += 1;
            *time += Duration::from_secs_f32(start.elapsed_ms(&end).unwrap_or(0.0) / 1e3);
        }
        totals.into_iter().map(|(name, (calls, time))| (name, calls, time)).collect()
    }
}
