//! Values as kernels take them, and the shapes of launches. Layouts mirror `kernels/cuda/common.cuh`.

use cudarc::driver::{CudaSlice, DevicePtr, DeviceRepr, LaunchArgs, LaunchConfig, PushKernelArg};
use latentq_codec::{Element, Grid};

use crate::tensor::Storage;
use crate::{MAX_BATCH, Shape, Tensor, View, ViewMut};

/// One argument of a kernel.
pub trait Argument {
    fn push_to<'a>(&'a self, builder: &mut LaunchArgs<'a>);
}

impl<T: DeviceRepr> Argument for T {
    fn push_to<'a>(&'a self, builder: &mut LaunchArgs<'a>) {
        builder.arg(self);
    }
}

/// A `#[repr(C)]` structure, passed by value.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct ByValue<T: Copy>(pub T);

// SAFETY: it wraps only `#[repr(C)]` structures of numbers that a kernel declares likewise.
unsafe impl<T: Copy> DeviceRepr for ByValue<T> {}

pub fn address<T>(memory: &CudaSlice<T>) -> u64 {
    memory.device_ptr(memory.stream()).0
}

/// A null pointer for none.
pub fn optional<T>(memory: &Option<CudaSlice<T>>) -> u64 {
    memory.as_ref().map_or(0, address)
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct RawView {
    pub data: u64,
    pub strides: [i64; 3],
    pub shape: [i32; 3],
    vector: i16,
    pub narrow: i16,
}

// SAFETY: it is the kernels' `View`.
unsafe impl DeviceRepr for RawView {}

impl View<'_> {
    pub(super) fn raw(&self) -> RawView {
        let Storage::Cuda { memory, is_narrow } = self.storage else { panic!("a CPU tensor was given to the GPU") };
        let size = if *is_narrow { 2 } else { 4 };
        let data = address(memory) + self.offset as u64 * size;
        let aligned = |axis: usize| self.shape[axis] == 1 || self.strides[axis].is_multiple_of(4);
        let vector = self.strides[2] == 1 && data.is_multiple_of(4 * size) && aligned(0) && aligned(1);
        assert!(i32::try_from(self.lines().max(self.width())).is_ok(), "{:?} is too large for a kernel", self.shape);
        RawView {
            data,
            strides: self.strides.map(|stride| stride as i64),
            shape: self.shape.map(|size| size as i32),
            vector: vector.into(),
            narrow: (*is_narrow).into(),
        }
    }

    /// Whether its rows are BF16 that can be copied sixteen bytes at a time.
    pub(super) fn suits_tensor_cores(&self) -> bool {
        let is_aligned = |axis: usize| self.shape[axis] == 1 || self.strides[axis].is_multiple_of(8);
        self.is_narrow() && self.strides[2] == 1 && self.offset.is_multiple_of(8) && is_aligned(0) && is_aligned(1)
    }

    /// Whether it can be read as it is by what takes such BF16, or else F32.
    pub(super) fn is_ready_as(&self, is_narrow: bool) -> bool {
        if is_narrow { self.suits_tensor_cores() } else { !self.is_narrow() }
    }

    /// For kernels that index a row's values directly.
    pub(super) fn raw_rows(&self) -> RawView {
        assert!(!self.is_narrow(), "this operation takes F32");
        assert!(self.strides[2] == 1 || self.width() == 1, "the values of a row must be adjacent");
        self.raw()
    }
}

impl ViewMut<'_> {
    pub(super) fn raw(&self) -> RawView {
        View { storage: self.storage, offset: self.offset, shape: self.shape, strides: self.strides }.raw()
    }
}

impl Tensor {
    pub(super) fn raw(&self) -> RawView {
        self.view().raw()
    }
}

/// The kernels' `Batch`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct RawBatch {
    first: RawView,
    data: [u64; MAX_BATCH],
    lengths: [i32; MAX_BATCH],
}

pub fn batch(views: impl IntoIterator<Item = RawView>) -> ByValue<RawBatch> {
    let mut batch = RawBatch { first: RawView::default(), data: [0; MAX_BATCH], lengths: [0; MAX_BATCH] };
    for (at, view) in views.into_iter().enumerate() {
        if at == 0 {
            batch.first = view;
        }
        let first = &mut batch.first;
        let same_steps =
            (0..3).all(|axis| view.strides[axis] == first.strides[axis] || axis == 0 && view.shape[0] == 1);
        assert!(same_steps && view.shape[1..] == first.shape[1..] && view.narrow == first.narrow);
        first.vector &= view.vector;
        (batch.data[at], batch.lengths[at]) = (view.data, view.shape[0]);
    }
    ByValue(batch)
}

/// The kernels' `Routes`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct RawRoutes {
    pub experts: u64,
    pub count: i32,
    pub per_token: i32,
    pub first_expert: u32,
    pub matrices: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct RawElement {
    grid: Grid,
    bits: u32,
    is_integer: u32,
}

impl From<Element> for RawElement {
    fn from(element: Element) -> Self {
        Self { grid: element.grid(), bits: element.bits() as u32, is_integer: element.is_integer().into() }
    }
}

pub fn blocks(grid: [usize; 2], block: [usize; 2], shared_floats: usize) -> LaunchConfig {
    let dimensions = |[x, y]: [usize; 2]| (x.max(1) as u32, y.max(1) as u32, 1);
    LaunchConfig {
        grid_dim: dimensions(grid),
        block_dim: dimensions(block),
        shared_mem_bytes: (shared_floats * size_of::<f32>()) as u32,
    }
}

/// The same with three dimensions, and no dynamic shared memory.
pub fn volume(grid: [usize; 3], block: [usize; 3]) -> LaunchConfig {
    let dimensions = |sizes: [usize; 3]| sizes.map(|size| size.max(1) as u32).into();
    LaunchConfig { grid_dim: dimensions(grid), block_dim: dimensions(block), shared_mem_bytes: 0 }
}

/// A thread for every four values of `shape`. A block is square when `source` is read across its rows.
pub fn four_per_thread([count, rows, width]: Shape, source: View) -> LaunchConfig {
    let across = width.div_ceil(4).next_power_of_two().min(if source.strides[2] > 1 { 4 } else { 64 });
    blocks([(count * rows).div_ceil(256 / across), width.div_ceil(4 * across)], [across, 256 / across], 0)
}

/// A warp for each row, with `shared_floats` of its own.
pub fn warp_per_row(lines: usize, shared_floats: usize) -> LaunchConfig {
    const WARPS: usize = 4;
    blocks([lines.div_ceil(WARPS), 1], [32, WARPS], WARPS * shared_floats)
}
