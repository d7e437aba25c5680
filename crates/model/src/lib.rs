//! Model families as descriptions, and the one forward pass that runs them.
//!
//! A family reads a config and names tensors, and gets a [`Model`]: shared blocks over weights that are not yet
//! loaded. A [`Run`] takes a [`Stream`] of tokens through the model one stage at a time, on any device.
//! With a [`Cache`] for each sequence, the same pass continues where an earlier one stopped.

pub mod blocks;
mod cache;
mod families;
mod forward;
mod inventory;
mod model;
mod run;
mod scope;
mod weights;

pub use cache::{Cache, CacheBytes};
pub use families::FAMILIES;
pub use forward::Stream;
pub use inventory::{Body, Inventory, Role, Unit};
pub use model::{Block, Model, Multipliers, Network, Sublayer};
pub use run::{Observer, Resident, Run, Tap};
pub use weights::{Id, Linear, Vector};
