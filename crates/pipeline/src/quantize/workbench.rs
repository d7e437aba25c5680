//! What a calibrated run works with.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use latentq_checkpoint::digest;
use latentq_codec::Format;
use latentq_compute::{Device, Precision};
use latentq_model::{Model, Unit};

use crate::forward::pass::shrinking;
use crate::forward::text::Texts;
use crate::sensitivity::{Sample, Sweep, predict};
use crate::{Events, Method, Recipe, Sensitivity};

#[derive(Clone)]
pub struct Workbench<'a> {
    pub model: &'a Model,
    pub device: Device,
    pub texts: Arc<Texts>,
    pub spill_folder: PathBuf,
}

impl<'a> Workbench<'a> {
    pub fn open(model: &'a Model, recipe: &Recipe, spill_folder: &Path, events: Events) -> Result<Self> {
        let (device, seed) = (recipe.compute.open(Precision::Fast, events)?, recipe.compute.seed.unwrap_or(0));
        let texts = Arc::new(Texts::read(model, &device, &recipe.data, &recipe.text, seed, events)?);
        let spill_folder = recipe.data.spill_folder.as_deref().unwrap_or(spill_folder).into();
        Ok(Self { model, device, texts, spill_folder })
    }

    pub fn tokens_hash(&self) -> String {
        digest(bytemuck::cast_slice(&self.texts.calibration.tokens))
    }

    /// Does `work`, and again in smaller batches if the device runs out of memory.
    pub fn shrinking<T>(&self, events: Events, mut work: impl FnMut(&Self) -> Result<T>) -> Result<T> {
        shrinking(&self.device, events, |device| work(&Self { device: device.clone(), ..self.clone() }))
    }

    pub fn measure(&self, units: &[&Unit], formats: &[Format], events: Events) -> Result<Sensitivity> {
        self.shrinking(events, |Self { model, device, texts, spill_folder }| {
            let sample = &Sample::new(model, device, &texts.calibration, None);
            predict(&Sweep { model, device, sample, units, method: Method::Calibrated, spill_folder, events }, formats)
        })
    }
}
