//! GGUF files. Ours also record where each tensor came from, so that they read back under the source's names.
//!
//! The container is written here because tensors arrive in any order, which the GGUF crates do not allow.

mod file;
mod header;
mod origin;
mod restore;
mod writer;

pub use file::File;
pub use header::{Metadata, Value};
pub use origin::{Function, Order, Origin};
pub(crate) use restore::{Module, Modules};
pub use writer::{Entry, Writer};

/// The hash of the header with this value set to 32 zeros.
const CHECKSUM: &str = "latentq.checksum";
/// For each tensor, the hash of its pieces' hashes.
const HASHES: &str = "latentq.hashes";
/// A JSON list with each tensor's [`Origin`].
const ORIGINS: &str = "latentq.origins";
/// Comes before the name of each of the source's side files, whose text is the value.
pub const SIDE_FILE: &str = "latentq.file.";
/// The source's canary, as JSON.
pub const CANARY: &str = "latentq.canary";
/// Ends the name of the tensor that multiplies an NVFP4 module.
pub const SCALE: &str = ".scale";
