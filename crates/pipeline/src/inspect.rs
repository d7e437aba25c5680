//! What a checkpoint's headers say.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use latentq_model::{Block, Inventory, Model, Role};
use serde::Serialize;

use crate::Subject;

/// A summary of a checkpoint.
#[derive(Clone, Debug, Serialize)]
pub struct Inspection {
    /// Its family, or `unknown`.
    pub family: &'static str,
    /// The total size of the weight files.
    pub bytes: u64,
    /// The same without the files' headers.
    pub tensor_bytes: u64,
    /// The number of tensors.
    pub tensors: usize,
    /// The number of parameters, scales not counted.
    pub parameters: u64,
    /// The parameters that each token is multiplied by.
    pub active_parameters: Option<usize>,
    /// What a 16-bit cache grows by with each token.
    pub cache_bytes_per_token: Option<usize>,
    /// A sequence's fixed recurrent state, in F32.
    pub state_bytes_per_sequence: Option<usize>,
    /// The blocks of each layer.
    pub layers: Vec<Vec<String>>,
    /// Sizes by role and format.
    pub roles: Vec<Share>,
}

/// The tensors of one role in one format.
#[derive(Clone, Debug, Serialize)]
pub struct Share {
    /// The role.
    pub role: Role,
    /// The format or plain type.
    pub format: String,
    /// Their parameters.
    pub parameters: u64,
    /// Their size.
    pub bytes: u64,
}

pub(crate) fn shares(inventory: &Inventory) -> Vec<Share> {
    let (mut totals, mut counted) = (BTreeMap::<(Role, String), [u64; 2]>::new(), HashSet::new());
    let mut add = |role, format, parameters: usize, bytes| {
        let total = totals.entry((role, format)).or_default();
        *total = [total[0] + parameters as u64, total[1] + bytes];
    };
    for (unit, matrix) in inventory.units.iter().flat_map(|unit| unit.matrices().map(move |matrix| (unit, matrix))) {
        add(unit.role, matrix.format_name(), matrix.size(), matrix.bytes());
        counted.extend(matrix.tensors().map(Arc::as_ptr));
    }
    for tensor in inventory.checkpoint.tensors().filter(|tensor| !counted.contains(&Arc::as_ptr(tensor))) {
        add(
            inventory.role_of(tensor),
            tensor.spec.dtype.to_string().to_lowercase(),
            tensor.spec.shape.iter().product(),
            tensor.spec.bytes(),
        );
    }
    totals.into_iter().map(|((role, format), [parameters, bytes])| Share { role, format, parameters, bytes }).collect()
}

fn layer_map(model: &Model) -> Vec<Vec<String>> {
    let describe = |block: &Block| match block {
        Block::Moe(moe) => format!("{} ({} of {})", block.kind(), moe.selection.per_token, moe.experts.input.count),
        _ => block.kind().into(),
    };
    let layers = model.network.sublayers.chunk_by(|a, b| a.layer == b.layer);
    layers.map(|sublayers| sublayers.iter().map(|sublayer| describe(&sublayer.block)).collect()).collect()
}

/// Sums a checkpoint up without reading its weights.
pub fn inspect(subject: &Subject) -> Inspection {
    let (inventory, model, roles) = (subject.inventory(), subject.model(), shares(subject.inventory()));
    Inspection {
        family: inventory.family,
        bytes: inventory.checkpoint.bytes(),
        tensor_bytes: roles.iter().map(|share| share.bytes).sum(),
        tensors: inventory.checkpoint.tensors().len(),
        parameters: roles.iter().map(|share| share.parameters).sum(),
        active_parameters: model.map(Model::active_weights),
        cache_bytes_per_token: model.map(Model::cache_bytes_per_token),
        state_bytes_per_sequence: model.map(Model::state_bytes_per_sequence),
        layers: model.map(layer_map).unwrap_or_default(),
        roles,
    }
}
