//! How a family names its tensors: each is checked for shape and recorded with its role.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::fmt::Display;
use std::sync::Arc;

use anyhow::{Result, bail};
use latentq_checkpoint::{Checkpoint, Matrix, Tensor};
use latentq_compute::Activation;
use rayon::prelude::*;

use crate::blocks::{Bank, Norm};
use crate::inventory::{address, fused_name};
use crate::{Body, Id, Linear, Role, Unit, Vector};

/// What a family has named so far.
#[derive(Default)]
pub struct Ledger {
    pub units: RefCell<Vec<Unit>>,
    pub roles: RefCell<HashMap<usize, Role>>,
    /// The stage whose weights are being named.
    pub stage: Cell<usize>,
}

/// How a family's norms work.
#[derive(Clone, Copy)]
pub struct NormStyle {
    pub epsilon: f32,
    /// What is added to the stored weights.
    pub offset: f32,
}

/// The names of an MLP's matrices: the gate (if any) and up, then down.
pub type MlpNames<'a> = (&'a [&'a str], &'a str);
pub const GATED: MlpNames = (&["gate_proj", "up_proj"], "down_proj");

/// The sizes of a stack of MLPs.
#[derive(Clone, Copy)]
pub struct BankShape {
    pub count: usize,
    pub width: usize,
    pub neurons: usize,
    pub activation: Activation,
}

/// A prefix of tensor names.
#[derive(Clone)]
pub struct Scope<'a> {
    pub checkpoint: &'a Checkpoint,
    pub ledger: &'a Ledger,
    pub layer: Option<usize>,
    /// Empty, or ending in a dot.
    prefix: String,
}

impl<'a> Scope<'a> {
    pub fn root(checkpoint: &'a Checkpoint, ledger: &'a Ledger) -> Self {
        Self { checkpoint, ledger, layer: None, prefix: String::new() }
    }

    pub fn at(&self, name: impl Display) -> Self {
        Self { prefix: format!("{}{name}.", self.prefix), ..self.clone() }
    }

    pub fn layer(&self, layer: usize) -> Self {
        Self { layer: Some(layer), ..self.at(format_args!("layers.{layer}")) }
    }

    /// The first of `prefixes` that has the module `landmark`, or else the first, so that errors name it.
    pub fn among(&self, prefixes: &[&str], landmark: &str) -> Self {
        let scopes = || prefixes.iter().map(|prefix| self.at(prefix));
        scopes().find(|scope| scope.has_matrix(landmark)).or(scopes().next()).expect("a prefix was given")
    }

    fn name(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    pub fn has_matrix(&self, module: &str) -> bool {
        self.checkpoint.has_matrix(&self.name(module))
    }

    /// A tensor, of any shape.
    pub fn tensor(&self, name: &str, role: Role) -> Result<Vector> {
        let tensor = self.checkpoint.tensor(&self.name(name))?;
        tensor.weight_scalar()?;
        self.claim([tensor], role);
        Ok(Vector { id: Id::new(), tensor: tensor.clone() })
    }

    pub fn shaped(&self, name: &str, shape: &[usize], role: Role) -> Result<Vector> {
        let vector = self.tensor(name, role)?;
        vector.tensor.expect_shape(shape)?;
        Ok(vector)
    }

    pub fn small(&self, name: &str, shape: &[usize]) -> Result<Vector> {
        self.shaped(name, shape, Role::Small)
    }

    pub fn norm(&self, module: &str, width: usize, style: NormStyle) -> Result<Norm> {
        Ok(Norm {
            weight: self.small(&format!("{module}.weight"), &[width])?,
            epsilon: style.epsilon,
            offset: style.offset,
        })
    }

    fn claim<'t>(&self, tensors: impl IntoIterator<Item = &'t Arc<Tensor>>, role: Role) {
        self.ledger.roles.borrow_mut().extend(tensors.into_iter().map(|tensor| (address(tensor), role)));
    }

    /// Records weights as a unit. Its name is relative to this scope.
    pub fn unit(&self, name: &str, role: Role, body: Body, pinned: Option<&'static str>) {
        let name = self.name(name).trim_end_matches('.').to_owned();
        let (layer, stage) = (self.layer, self.ledger.stage.get());
        let unit = Unit { name, layer, stage, role, body, writes_stream: false, pinned, stacks: None };
        self.claim(unit.matrices().flat_map(Matrix::tensors), role);
        self.ledger.units.borrow_mut().push(unit);
    }

    pub fn matrix(&self, module: &str, shape: [usize; 2]) -> Result<Matrix> {
        self.checkpoint.matrix(&self.name(module), shape)
    }

    /// Modules that read the same `inputs` and that engines fuse, each with its number of outputs.
    pub fn fused(&self, role: Role, modules: &[(&str, usize)], inputs: usize) -> Result<Linear> {
        let parts = modules.iter().map(|&(module, outputs)| self.matrix(module, [outputs, inputs]));
        let linear = Linear::new(1, parts.collect::<Result<_>>()?);
        let names: Vec<_> = modules.iter().map(|(module, _)| *module).collect();
        self.unit(&fused_name("", &names), role, Body::Linear(linear.clone()), None);
        Ok(linear)
    }

    pub fn linear(&self, role: Role, module: &str, [outputs, inputs]: [usize; 2]) -> Result<Linear> {
        self.fused(role, &[(module, outputs)], inputs)
    }

    /// The projection that ends a mixer.
    pub fn mixer_output(&self, module: &str, shape: [usize; 2]) -> Result<Linear> {
        let linear = self.linear(Role::Mixer, module, shape)?;
        self.ledger.units.borrow_mut().last_mut().expect("just added").writes_stream = true;
        Ok(linear)
    }

    /// The MLP whose matrices are directly in this scope.
    pub fn mlp(
        &self,
        role: Role,
        (inputs, output): MlpNames,
        [width, neurons]: [usize; 2],
        activation: Activation,
    ) -> Result<Bank> {
        let input = inputs.iter().map(|module| self.matrix(module, [neurons, width])).collect::<Result<_>>()?;
        let output = vec![self.matrix(output, [width, neurons])?];
        Ok(self.bank(
            "",
            role,
            Bank { input: Linear::new(1, input), output: Linear::new(1, output), activation, basis: None },
        ))
    }

    pub fn bank(&self, name: &str, role: Role, bank: Bank) -> Bank {
        self.unit(name, role, Body::Bank(bank.clone()), None);
        bank
    }

    /// `experts.<e>.<module>` for each expert and module.
    pub fn per_expert(&self, count: usize, modules: &[&str], shape: [usize; 2]) -> Result<Linear> {
        let (checkpoint, prefix) = (self.checkpoint, &self.prefix);
        if checkpoint.has_matrix(&format!("{prefix}experts.{count}.{}", modules[0])) {
            bail!("{} has more than the {count} `{prefix}experts` that config.json gives", checkpoint.folder.display());
        }
        let find = |at: usize| {
            checkpoint.matrix(&format!("{prefix}experts.{}.{}", at / modules.len(), modules[at % modules.len()]), shape)
        };
        // The first and the last come first, so that an absurd count fails before anything is allocated for it.
        find(0).and_then(|_| find(count * modules.len() - 1))?;
        let parts: Vec<_> = (0..count * modules.len()).into_par_iter().map(find).collect();
        Ok(Linear::new(count, parts.into_iter().collect::<Result<_>>()?))
    }

    /// Routed experts, one module each or, under the names `stacks`, all in two tensors.
    pub fn experts(&self, (inputs, output): MlpNames, stacks: Option<[&str; 2]>, shape: BankShape) -> Result<Bank> {
        let BankShape { count, width, neurons, activation } = shape;
        let is_stacked = !self.has_matrix(&format!("experts.0.{output}"));
        let (stacks, unused_stacks) = (stacks.filter(|_| is_stacked), stacks.filter(|_| !is_stacked));
        let find = |side: usize, modules: &[&str], [rows, columns]: [usize; 2]| {
            let Some(stacks) = stacks else { return self.per_expert(count, modules, [rows, columns]) };
            let tensor = self.checkpoint.tensor(&self.name(stacks[side]))?;
            tensor.expect_shape(&[count, modules.len() * rows, columns])?;
            let parts = (0..count * modules.len()).map(|at| {
                let module = self.name(&format!("experts.{}.{}", at / modules.len(), modules[at % modules.len()]));
                Matrix::within(tensor, module, at * rows..(at + 1) * rows)
            });
            Ok(Linear::new(count, parts.collect::<Result<_>>()?))
        };
        let (input, output) = (find(0, inputs, [neurons, width])?, find(1, &[output], [width, neurons])?);
        let bank = self.bank("experts", Role::Experts, Bank { input, output, activation, basis: None });
        self.ledger.units.borrow_mut().last_mut().expect("just added").stacks =
            unused_stacks.map(|names| names.map(|name| self.name(name)));
        Ok(bank)
    }
}
