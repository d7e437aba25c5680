//! Maps safetensors folders and GGUF files, decodes their quantized matrices, and writes both.

mod checkpoint;
mod config;
pub mod dialect;
mod documents;
pub mod gguf;
pub mod manifest;
mod mapping;
mod matrix;
mod places;
mod shard;
mod shard_header;
mod shard_plan;
mod side_files;
mod tensor;
mod writer;

pub use checkpoint::Checkpoint;
pub use config::{Config, ConfigFile};
pub use dialect::{Dialect, input_scale_tensor, packed_specs, packed_tensors};
pub use documents::{read_json, read_text, read_toml_text};
pub use mapping::release_all_pages;
pub use matrix::{Grain, Matrix, Weights};
pub use places::{Place, Places};
pub use safetensors::Dtype;
pub use shard_plan::{DEFAULT_SHARD_BYTES, ShardPlan};
pub use side_files::WORK_FOLDER_ENDING;
pub use tensor::{Spec, Tensor, Unusable, digest, dtype_of, in_steps};
pub use writer::Writer;
