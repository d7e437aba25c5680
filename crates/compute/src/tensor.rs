//! Arrays of numbers on a device, and views into them.

use std::ops::Range;

use cudarc::driver::CudaSlice;

/// Matrices, rows in each, and columns in each.
pub type Shape = [usize; 3];

/// Where a tensor's values live.
pub enum Storage {
    Host(Vec<f32>),
    Cuda {
        memory: CudaSlice<u8>,
        /// Whether the values are BF16, as the results of a [`crate::Device::narrowing`] device are.
        is_narrow: bool,
    },
}

/// A stack of matrices within some storage. The methods that narrow it panic on a range outside it.
#[derive(Clone, Copy)]
pub struct Strided<S> {
    pub(crate) storage: S,
    pub(crate) offset: usize,
    pub(crate) shape: Shape,
    pub(crate) strides: Shape,
}

/// A stack of matrices that owns its values.
pub type Tensor = Strided<Storage>;
/// A read-only part of a tensor.
pub type View<'a> = Strided<&'a Storage>;
/// A writable part of a tensor.
pub type ViewMut<'a> = Strided<&'a mut Storage>;

const fn dense_strides([_, rows, columns]: Shape) -> Shape {
    [rows * columns, columns, 1]
}

impl Tensor {
    pub(crate) fn new(storage: Storage, shape: Shape) -> Self {
        Self { storage, offset: 0, shape, strides: dense_strides(shape) }
    }

    /// All of it, to read.
    pub fn view(&self) -> View<'_> {
        Strided { storage: &self.storage, offset: self.offset, shape: self.shape, strides: self.strides }
    }

    /// The bytes of one value.
    pub fn value_bytes(&self) -> usize {
        if self.view().is_narrow() { 2 } else { 4 }
    }

    /// All of it, to write.
    pub fn view_mut(&mut self) -> ViewMut<'_> {
        Strided { storage: &mut self.storage, offset: self.offset, shape: self.shape, strides: self.strides }
    }
}

impl View<'_> {
    pub(crate) fn is_narrow(&self) -> bool {
        matches!(self.storage, Storage::Cuda { is_narrow: true, .. })
    }

    /// Consecutive runs of columns, which together are all of them.
    pub fn split<const N: usize>(self, widths: [usize; N]) -> [Self; N] {
        assert_eq!(widths.iter().sum::<usize>(), self.width());
        let mut end = 0;
        widths.map(|width| {
            end += width;
            self.columns(end - width..end)
        })
    }

    /// Repeats each dimension of size one up to `shape`.
    pub fn broadcast(mut self, shape: Shape) -> Self {
        for axis in (0..3).filter(|&axis| self.shape[axis] != shape[axis]).collect::<Vec<_>>() {
            assert_eq!(self.shape[axis], 1, "cannot broadcast {:?} to {shape:?}", self.shape);
            (self.shape[axis], self.strides[axis]) = (shape[axis], 0);
        }
        self
    }
}

impl<S> Strided<S> {
    /// Its three sizes.
    pub fn shape(&self) -> Shape {
        self.shape
    }

    /// The number of values.
    pub fn size(&self) -> usize {
        self.shape.iter().product()
    }

    /// The number of rows in all matrices together.
    pub fn lines(&self) -> usize {
        self.shape[0] * self.shape[1]
    }

    /// The length of a row.
    pub fn width(&self) -> usize {
        self.shape[2]
    }

    pub(crate) fn is_dense(&self) -> bool {
        (0..3).all(|axis| self.shape[axis] == 1 || self.strides[axis] == dense_strides(self.shape)[axis])
    }

    fn narrow(mut self, axis: usize, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.shape[axis], "{range:?} is outside {:?}", self.shape);
        self.offset += range.start * self.strides[axis];
        self.shape[axis] = range.len();
        self
    }

    fn swap(mut self, a: usize, b: usize) -> Self {
        self.shape.swap(a, b);
        self.strides.swap(a, b);
        self
    }

    /// Some of the matrices.
    pub fn matrices(self, range: Range<usize>) -> Self {
        self.narrow(0, range)
    }

    /// Some rows of each matrix.
    pub fn rows(self, range: Range<usize>) -> Self {
        self.narrow(1, range)
    }

    /// Some columns of each matrix.
    pub fn columns(self, range: Range<usize>) -> Self {
        self.narrow(2, range)
    }

    /// Each matrix transposed.
    pub fn transposed(self) -> Self {
        self.swap(1, 2)
    }

    /// The first two dimensions exchanged.
    pub fn regrouped(self) -> Self {
        self.swap(0, 1)
    }

    /// Each square matrix's diagonal, as one row.
    pub fn diagonal(mut self) -> Self {
        assert_eq!(self.shape[1], self.shape[2]);
        (self.shape[1], self.strides[2]) = (1, self.strides[1] + self.strides[2]);
        self
    }

    /// Turns `[1, tokens, heads × width]` into `[tokens, heads, width]`.
    pub fn heads(mut self, width: usize) -> Self {
        assert!(self.shape[0] == 1 && self.width().is_multiple_of(width), "{:?} has no heads of {width}", self.shape);
        self.shape = [self.shape[1], self.shape[2] / width, width];
        self.strides = [self.strides[1], self.strides[2] * width, self.strides[2]];
        self
    }

    /// Turns `[1, sequences × length, width]` into `[sequences, length, width]`.
    pub fn sequences(mut self, length: usize) -> Self {
        assert!(self.shape[0] == 1 && self.shape[1].is_multiple_of(length), "{:?} has no runs of {length}", self.shape);
        self.shape = [self.shape[1] / length, length, self.shape[2]];
        self.strides[0] = self.strides[1] * length;
        self
    }

    /// The same values in another shape. They must lie densely.
    pub fn reshaped(mut self, shape: Shape) -> Self {
        assert!(self.is_dense() && self.size() == shape.iter().product::<usize>(), "{:?} is not {shape:?}", self.shape);
        (self.shape, self.strides) = (shape, dense_strides(shape));
        self
    }

    /// Turns a dense `[tokens, heads, width]` into `[1, tokens, heads × width]`.
    pub fn joined(self) -> Self {
        let [tokens, heads, width] = self.shape;
        self.reshaped([1, tokens, heads * width])
    }
}
