//! Where AMX cannot exist, its types have no values and every product goes to faer.

use ndarray::{ArrayView2, ArrayViewMut2};

use crate::Product;

#[derive(Clone, Copy)]
pub enum Amx {}

pub enum Tiles {}

impl Amx {
    pub fn detect() -> Option<Self> {
        None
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
