//! What each tensor of a checkpoint is for. Nothing after this point matches names.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::sync::Arc;

use anyhow::Result;
use latentq_checkpoint::{Checkpoint, Matrix, Tensor};
use latentq_codec::Scalar;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Linear;
use crate::blocks::Bank;

/// What weights do in a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Role {
    /// Routed experts.
    Experts,
    /// The MLP of a layer that has no experts.
    Mlp,
    /// Experts that see every token.
    SharedExperts,
    /// Projections of attention and of recurrent layers.
    Mixer,
    /// What chooses or weighs experts.
    Router,
    /// Latent projections and basis matrices, which all experts of a layer depend on.
    SharedBasis,
    /// The token embeddings.
    Embedding,
    /// The output projection.
    Head,
    /// Norms, convolutions, decay and write gates, and attention-residual vectors.
    Small,
    /// What the text model does not use, such as a vision tower or a draft head.
    Other,
}

impl fmt::Display for Role {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// The weights of a unit.
#[derive(Clone, Debug)]
pub enum Body {
    /// Projections that engines fuse.
    Linear(Linear),
    /// An MLP, or a layer's experts.
    Bank(Bank),
}

/// Weights that must share a format.
#[derive(Clone, Debug)]
pub struct Unit {
    /// The module's name, or for fused modules `parent.first+second`.
    pub name: String,
    /// Its layer, unless it is outside the layers.
    pub layer: Option<usize>,
    /// The stage of the forward pass that uses it.
    pub stage: usize,
    /// What it does.
    pub role: Role,
    /// Its weights.
    pub body: Body,
    /// Whether it is the projection that ends a mixer, which tensor parallelism splits along its inputs.
    pub writes_stream: bool,
    /// Why it can never be stored quantized, if so.
    pub pinned: Option<&'static str>,
    /// For experts that are stored one by one: the family's names for the two tensors that would stack them.
    pub stacks: Option<[String; 2]>,
}

impl Unit {
    /// Its projections, in the order of use.
    pub fn linears(&self) -> Vec<&Linear> {
        match &self.body {
            Body::Linear(linear) => vec![linear],
            Body::Bank(bank) => vec![&bank.input, &bank.output],
        }
    }

    /// Its identity, which is that of its first projection.
    pub fn id(&self) -> crate::Id {
        self.linears()[0].id
    }

    /// All of its matrices.
    pub fn matrices(&self) -> impl Iterator<Item = &Matrix> {
        self.linears().into_iter().flat_map(Linear::parts)
    }

    /// The first matrix, whose storage stands for that of the rest.
    pub fn first(&self) -> &Matrix {
        &self.linears()[0].parts()[0]
    }

    /// Whether calibration has anything to say about it.
    pub fn learns_from_text(&self) -> bool {
        !matches!(self.role, Role::Embedding | Role::Head) && self.pinned.is_none()
    }

    /// Its number of weights.
    pub fn size(&self) -> usize {
        self.linears().into_iter().map(Linear::size).sum()
    }

    /// The bytes that it takes as stored.
    pub fn bytes(&self) -> u64 {
        self.matrices().map(Matrix::bytes).sum()
    }
}

pub(crate) fn fused_name(parent: &str, modules: &[&str]) -> String {
    format!("{parent}{}", modules.join("+"))
}

/// A checkpoint whose tensors have been given roles.
pub struct Inventory {
    /// The checkpoint.
    pub checkpoint: Checkpoint,
    /// The family's name, or `unknown`.
    pub family: &'static str,
    /// Every matrix of the text model, in the order of the forward pass.
    pub units: Vec<Unit>,
    /// By the tensor's address, since a large model has half a million names.
    pub(crate) roles: HashMap<usize, Role>,
}

pub(crate) fn address(tensor: &Arc<Tensor>) -> usize {
    Arc::as_ptr(tensor).addr()
}

impl Inventory {
    /// The name of a family that has no description.
    pub const UNKNOWN: &str = "unknown";

    /// Lists the linear modules of any checkpoint, fused as engines fuse them under the usual names.
    pub fn of_unknown_family(checkpoint: Checkpoint) -> Result<Self> {
        const FUSED: [&[&str]; 5] = [
            &["q_proj", "k_proj", "v_proj"],
            &["gate_proj", "up_proj"],
            &["w1", "w3"],
            &["q_a_proj", "kv_a_proj_with_mqa"],
            &["in_proj_qkv", "in_proj_z"],
        ];
        let find = |module: &str| {
            if checkpoint.get(&format!("{module}.weight_scale")).is_some() {
                return checkpoint.quantized_matrix(module).ok();
            }
            let tensor = checkpoint
                .get(&format!("{module}.weight"))
                .filter(|tensor| tensor.spec.shape.len() == 2 && !tensor.bytes.is_empty())?;
            Matrix::within(tensor, module.into(), 0..tensor.spec.shape[0]).ok()
        };
        let modules = checkpoint.tensors().filter_map(|tensor| {
            tensor.name().strip_suffix(".weight").or_else(|| tensor.name().strip_suffix(".weight_packed"))
        });
        let mut units = Vec::new();
        for matrix in modules.filter_map(find) {
            let (parent, leaf) = matrix.module.split_at(matrix.module.rfind('.').map_or(0, |dot| dot + 1));
            let group = FUSED.into_iter().find(|group| group.contains(&leaf)).unwrap_or_default();
            let siblings = group
                .iter()
                .map(|name| find(&format!("{parent}{name}")).filter(|other| other.columns == matrix.columns));
            let (name, parts) = match siblings.collect::<Option<Vec<_>>>().filter(|parts| !parts.is_empty()) {
                Some(_) if leaf != group[0] => continue,
                Some(parts) => (fused_name(parent, group), parts),
                None => (matrix.module.clone(), vec![matrix]),
            };
            units.push(Unit {
                name,
                layer: None,
                stage: 0,
                role: Role::Other,
                body: Body::Linear(Linear::new(1, parts)),
                writes_stream: false,
                pinned: None,
                stacks: None,
            });
        }
        Ok(Self { checkpoint, family: Self::UNKNOWN, units, roles: HashMap::new() })
    }

    /// The role of one of the checkpoint's tensors.
    pub fn role_of(&self, tensor: &Arc<Tensor>) -> Role {
        self.roles.get(&address(tensor)).copied().unwrap_or(Role::Other)
    }

    /// Fails if a tensor that the text model uses holds a NaN or an infinity. Others may be masks, say.
    pub fn check_finite(&self, tensor: &Arc<Tensor>) -> Result<()> {
        if self.role_of(tensor) == Role::Other { Ok(()) } else { tensor.check_finite() }
    }

    /// The quantized modules that are in no unit, such as those of a draft head.
    pub fn carried(&self) -> impl Iterator<Item = Result<Matrix>> {
        let unknown = self.units.iter().filter(|unit| unit.role == Role::Other).flat_map(Unit::matrices);
        let listed: HashSet<_> = unknown.map(|matrix| matrix.module.as_str()).collect();
        let others = self.checkpoint.tensors().filter(|tensor| self.role_of(tensor) == Role::Other);
        let modules = others.filter_map(|tensor| tensor.name().strip_suffix(".weight_scale"));
        modules.filter(move |module| !listed.contains(module)).map(|module| self.checkpoint.quantized_matrix(module))
    }

    /// The role that goes to four bits: routed experts or, in a model without any, the MLPs.
    pub fn bulk_role(&self) -> Role {
        if self.units.iter().any(|unit| unit.role == Role::Experts) { Role::Experts } else { Role::Mlp }
    }

    /// The type in which engines will hold the model, and so the type of integer formats' scales.
    pub fn scalar(&self) -> Scalar {
        self.units.iter().find_map(|unit| unit.first().scalar()).unwrap_or(Scalar::Bf16)
    }
}
