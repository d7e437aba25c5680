//! Where x86's BF16 instructions cannot exist, these types have no values and every product goes to faer.

use ndarray::{ArrayView2, ArrayViewMut2};

use crate::Product;

#[derive(Clone, Copy)]
pub enum Bf16 {}

pub enum Tiles {}

impl Bf16 {
    pub fn detect() -> Option<Self> {
        None
    }

    pub fn name(self) -> &'static str {
        match self {}
    }

    pub fn left(self, _: ArrayView2<f32>, _: Option<&[u32]>) -> Tiles {
        match self {}
    }

    pub fn right(self, _: ArrayView2<f32>) -> Tiles {
        match self {}
    }
}

impl Tiles {
    pub fn multiply(&self, _: usize, _: &Self, _: usize, _: ArrayViewMut2<f32>, _: Product) {
        match *self {}
    }
}
