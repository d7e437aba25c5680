//! The setting in which blocks run: a device, the weights on it, and who is watching.

use std::any::Any;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};
use latentq_compute::{Device, Dispatch, Gather, InputRows, Routes, Routing, Scan, Tensor, View, Weights};

use crate::{Id, Linear, Model, Vector};

/// What was loaded, and which variant or part of it.
pub(crate) type Key = (Id, [u64; 2]);

/// Weights on a device. They are loaded on first use and stay until this is dropped.
#[derive(Default)]
pub struct Resident {
    loaded: Mutex<HashMap<Key, Arc<dyn Any + Send + Sync>>>,
    pub(crate) keeps_packed: bool,
}

impl Resident {
    /// Weights stay as they are stored. That suits many short passes, where decoding once suits a few long ones.
    pub fn packed() -> Self {
        Self { keeps_packed: true, ..Self::default() }
    }

    /// Drops all that was loaded.
    pub fn clear(&self) {
        self.loaded.lock().expect("no panic while locked").clear();
    }

    /// Drops what was loaded for one projection.
    pub fn evict(&self, linear: &Linear) {
        self.loaded.lock().expect("no panic while locked").retain(|(id, _), _| *id != linear.id);
    }
}

/// The input of a unit, as the forward pass meets it.
#[derive(Clone, Copy)]
pub struct Tap<'a> {
    /// The unit's first projection.
    pub linear: Id,
    /// `[1, tokens, width]`.
    pub input: View<'a>,
    /// For routed experts, where the tokens go.
    pub routes: Option<&'a Routes>,
}

/// Is shown the input of every unit.
pub type Observer<'a> = &'a (dyn Fn(Tap) -> Result<()> + Sync);

/// Is shown the operands of every recurrence.
pub type ScanObserver<'a> = &'a (dyn Fn(Scan) -> Result<()> + Sync);

/// A model on a device.
#[derive(Clone, Copy)]
pub struct Run<'a> {
    /// The model.
    pub model: &'a Model,
    /// The device.
    pub device: &'a Device,
    /// Where loaded weights are kept. It serves one device at one precision.
    pub resident: &'a Resident,
    /// Projections to use in place of the model's own.
    pub swaps: &'a [(Id, Linear)],
    /// Who is shown the units' inputs.
    pub observer: Option<Observer<'a>>,
    /// Who is shown the recurrences.
    pub scan_observer: Option<ScanObserver<'a>>,
}

/// A stack of matrices that is ready to multiply.
pub(crate) struct Projection {
    weights: Weights,
    /// Each matrix's global scale for its inputs, where those are rounded to NVFP4.
    input_divisors: Option<Vec<f32>>,
}

impl Projection {
    pub fn new(weights: Weights, linear: &Linear, experts: Range<usize>) -> Result<Self> {
        let divisors = experts.map(|expert| linear.parts_of(expert..expert + 1)[0].input_divisor());
        let divisors: Vec<_> = divisors.collect::<Result<_>>()?;
        let module = &linear.parts()[0].module;
        ensure!(
            divisors.iter().all(|one| one.is_some() == divisors[0].is_some()),
            "only some experts beside `{module}` have an input scale"
        );
        Ok(Self { weights, input_divisors: divisors.into_iter().collect() })
    }

    pub fn apply(&self, device: &Device, x: View, routed: Option<(&Dispatch, InputRows)>) -> Result<Tensor> {
        let project = |x: View, routed| match routed {
            Some((dispatch, rows)) => device.project_routed(x, rows, &self.weights, dispatch),
            None => device.project(x, &self.weights, None),
        };
        let Some(divisors) = &self.input_divisors else { return project(x, routed) };
        let placement = routed.map(|(dispatch, _)| device.placement(dispatch)).transpose()?;
        let by_token = placement.as_ref().filter(|_| matches!(routed, Some((_, InputRows::Tokens))));
        let mut x = device.gather(x, Gather { rows: by_token.map(|rows| &rows.tokens[..]), ..Gather::default() })?;
        let matrix_of = |row: usize| placement.as_ref().map_or(0, |rows| rows.matrices[row]);
        let per_row: Vec<_> = (0..x.lines()).map(|row| divisors[matrix_of(row)]).collect();
        device.round_activations(&mut x, &per_row)?;
        project(x.view(), routed.map(|(dispatch, _)| (dispatch, InputRows::Dispatched)))
    }
}

impl<'a> Run<'a> {
    /// The model as it is stored, unobserved.
    pub fn new(model: &'a Model, device: &'a Device, resident: &'a Resident) -> Self {
        Self { model, device, resident, swaps: &[], observer: None, scan_observer: None }
    }

    pub(crate) fn keep<T: Any + Send + Sync>(&self, key: Key, load: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
        let loaded = || self.resident.loaded.lock().expect("no panic while locked");
        let known = loaded().get(&key).cloned();
        if let Some(known) = known {
            return Ok(known.downcast().expect("one type for each key"));
        }
        let new = Arc::new(load()?);
        loaded().insert(key, new.clone());
        Ok(new)
    }

    /// A small tensor of `rows` rows, computed on the host once.
    pub(crate) fn constant(
        &self,
        id: Id,
        rows: usize,
        values: impl FnOnce() -> Result<Vec<f32>>,
    ) -> Result<Arc<Tensor>> {
        self.keep((id, [rows as u64, 0]), || {
            let values = values()?;
            self.device.upload([1, rows, values.len() / rows], &values)
        })
    }

    /// A vector as it is stored, cut into `rows` rows.
    pub(crate) fn vector(&self, vector: &Vector, rows: usize) -> Result<Arc<Tensor>> {
        self.constant(vector.id, rows, || vector.values())
    }

    /// The projection that stands in for `linear`, or that one itself.
    pub(crate) fn resolve<'l>(&'l self, linear: &'l Linear) -> &'l Linear {
        self.swaps.iter().find(|(id, _)| *id == linear.id).map_or(linear, |(_, replacement)| replacement)
    }

    pub(crate) fn observe(&self, linear: &Linear, input: View, routing: Option<&Routing>) -> Result<()> {
        let Some(observer) = self.observer else { return Ok(()) };
        let routes = routing.map(|routing| self.device.routes(routing)).transpose()?;
        observer(Tap { linear: linear.id, input, routes: routes.as_ref() })
    }

    /// A run of experts, in the form that the resident keeps.
    pub(crate) fn projection(&self, linear: &Linear, experts: Range<usize>) -> Result<Projection> {
        let weights = match self.resident.keeps_packed {
            true => linear.hold(self.device, experts.clone()),
            false => self.device.prepare(linear.load(self.device, &Vec::from_iter(experts.clone()))?),
        };
        Projection::new(weights?, linear, experts)
    }

    /// `x` through a single projection.
    pub(crate) fn project(&self, linear: &Linear, x: View) -> Result<Tensor> {
        self.observe(linear, x, None)?;
        let linear = self.resolve(linear);
        self.keep((linear.id, [0; 2]), || self.projection(linear, 0..1))?.apply(self.device, x, None)
    }

    /// The same with a result in F32 on every device, for values whose errors are magnified: logits and decays.
    pub(crate) fn project_precisely(&self, linear: &Linear, x: View) -> Result<Tensor> {
        Run { device: &self.device.narrowing(false), ..*self }.project(linear, x)
    }
}
