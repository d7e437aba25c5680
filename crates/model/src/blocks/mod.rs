//! The blocks that families are composed of, each written once for every device.

mod attention;
mod bank;
mod delta;
mod latent_attention;
mod mamba;
mod moe;
mod norm;
mod recurrent;
mod rope;

pub(crate) use attention::Carried;
pub use attention::{Attention, ValueResidual};
pub use bank::{Bank, Basis};
pub use delta::{Delta, DeltaInputs};
pub use latent_attention::LatentAttention;
pub use mamba::Mamba;
pub use moe::{Latent, Moe, SharedExperts};
pub use norm::{Norm, Reader};
pub use recurrent::{Convolution, Decay};
pub use rope::Rope;
