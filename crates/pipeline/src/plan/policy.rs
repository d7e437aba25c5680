//! The precision policy: which formats each unit may have, and why.

use std::collections::HashSet;

use anyhow::{Result, bail};
use latentq_codec::{Format, Layout};
use latentq_export::{LoadRules, Menu, Severity};
use latentq_model::{Inventory, Role, Unit};

use super::overrides::{self, Override};
use crate::Recipe;
use crate::output::Destination;
use crate::solver::UnitFormat;

/// The formats that a unit may have, where none means the source's bytes.
#[derive(Clone, Debug)]
pub struct Latitude {
    pub options: Vec<Option<UnitFormat>>,
    /// The format that it would have first, whatever its width.
    wanted: Option<Format>,
    /// Why it is limited so. It is empty when only the budget decides.
    pub reason: String,
}

impl Latitude {
    fn kept(reason: impl Into<String>) -> Self {
        Self { options: vec![None], wanted: None, reason: reason.into() }
    }
}

pub struct Policy<'a> {
    pub destination: &'a Destination<'a>,
    pub inventory: &'a Inventory,
    pub recipe: &'a Recipe,
    pub rules: LoadRules,
    overrides: Vec<Option<Override>>,
    /// The layers between the edges.
    inner_layers: std::ops::Range<usize>,
    bulk_role: Role,
}

impl<'a> Policy<'a> {
    pub fn new(destination: &'a Destination<'a>) -> Result<Self> {
        let Destination { inventory, recipe, .. } = *destination;
        let (bulk_role, edge) =
            (inventory.bulk_role(), if recipe.uniform { 0 } else { recipe.edge_layers.unwrap_or(1) });
        let layers: Vec<_> =
            inventory.units.iter().filter(|unit| unit.role == bulk_role).filter_map(|unit| unit.layer).collect();
        let inner_layers = match edge {
            0 => 0..usize::MAX,
            _ if edge >= layers.len() => 0..0,
            _ => layers[edge - 1] + 1..layers[layers.len() - edge],
        };
        let (rules, overrides) =
            (LoadRules::new(recipe.target, recipe.tensor_parallel), overrides::resolve(inventory, &recipe.rule)?);
        Ok(Self { destination, inventory, recipe, rules, overrides, inner_layers, bulk_role })
    }

    pub fn without_edges(self) -> Self {
        Self { inner_layers: 0..usize::MAX, ..self }
    }

    pub fn is_bulk(&self, unit: &Unit) -> bool {
        unit.role == self.bulk_role
    }

    /// A format under the name that the output has for it.
    fn spelt(&self, format: Format) -> Format {
        if self.destination.gguf.is_some() { format.in_gguf() } else { format }
    }

    /// The layout in which a unit that is not rounded is stored, unless that is plain. GGUF decodes what it lacks.
    pub fn kept_layout(&self, unit: &Unit) -> Option<Layout> {
        let is_decoded = self.destination.gguf.as_ref().is_some_and(|gguf| gguf.kept_type(unit).scalar().is_some());
        unit.first().layout().filter(|_| !is_decoded)
    }

    /// The name of that format or plain type.
    pub fn kept_name(&self, unit: &Unit) -> String {
        self.destination
            .gguf
            .as_ref()
            .map_or_else(|| unit.first().format_name(), |gguf| gguf.kept_type(unit).to_string())
    }

    fn is_already(&self, unit: &Unit, format: Format) -> bool {
        self.kept_layout(unit).and_then(Format::of_layout).is_some_and(|own| self.spelt(own) == format)
    }

    /// What the unit gets for this format, or why it cannot have it.
    ///
    /// The planner is stricter with itself than with what a user asks for.
    fn fit(&self, unit: &Unit, format: Format, menu: &Menu, asked: bool) -> Result<UnitFormat, String> {
        let objection = self.rules.objection(self.inventory, unit, format).filter(|objection| {
            objection.severity == Severity::Refused || (objection.severity == Severity::Avoided && !asked)
        });
        match (objection, &self.destination.gguf) {
            (Some(objection), _) => Err(objection.reason),
            (None, Some(gguf)) => Ok(UnitFormat::by_projection(unit, |linear| gguf.fit(linear, format))?),
            _ if menu.allows(unit, Some(format)) => Ok(format.into()),
            _ => Err(format!("{} cannot load it beside the other formats", self.rules.target)),
        }
    }

    /// What to tell of a unit that got a fallback in place of the format that was wanted.
    pub fn fallback(&self, unit: &Unit, latitude: &Latitude, format: UnitFormat) -> Option<String> {
        let (gguf, wanted) = (self.destination.gguf.as_ref()?, latitude.wanted?);
        let (_, got) = format.of(unit).find(|&(linear, got)| got != wanted && gguf.fit(linear, wanted) == Ok(got))?;
        Some(format!("{got} where rows are not whole spans of {}, as {wanted} needs", wanted.span()))
    }

    fn demand(&self, unit: &Unit, format: Format, menu: &Menu, reason: String) -> Result<Latitude> {
        if self.is_already(unit, format) {
            return Ok(Latitude::kept(format!("already {format}")));
        }
        match self.fit(unit, format, menu, true) {
            Ok(got) => Ok(Latitude { options: vec![Some(got)], wanted: Some(format), reason }),
            Err(why) => bail!("`{}` cannot be {format}: {why}; choose another format or --target", unit.name),
        }
    }

    /// The 4-bit formats that the planner may use, in order of preference.
    fn narrow_formats(&self) -> Vec<Format> {
        match self.recipe.format.or(self.recipe.rounds_activations().then_some(Format::Nvfp4)) {
            Some(format) => vec![self.spelt(format)],
            None if self.destination.gguf.is_some() => vec![Format::Q4K, Format::Iq4Xs],
            None => vec![Format::Nvfp4, Format::Int4G32, Format::Mxfp4, Format::Int4G64, Format::Int4G128],
        }
    }

    /// The wider ones. GGUF has a step between 4 bits and 8, for a budget to buy where 8 are not a must.
    fn wide_formats(&self, needs_8_bits: bool) -> Vec<Format> {
        let has_step = self.recipe.has_budget() && !needs_8_bits && self.narrow_formats()[0].bits() == 4;
        match self.destination.gguf {
            Some(_) if has_step => vec![Format::Q6K, Format::Q8_0],
            Some(_) => vec![Format::Q8_0],
            None => vec![Format::Int8, Format::Fp8],
        }
    }

    /// `formats`, and in GGUF also the first projection of each beside the last of every other.
    fn mixes(&self, unit: &Unit, formats: Vec<UnitFormat>) -> Vec<UnitFormat> {
        let may_mix = self.destination.gguf.is_some() && unit.linears().len() > 1;
        let pairs = formats.iter().flat_map(|one| formats.iter().map(|other| UnitFormat { last: other.last, ..*one }));
        let mut seen = HashSet::new();
        formats.iter().copied().chain(pairs.filter(|_| may_mix)).filter(|format| seen.insert(*format)).collect()
    }

    /// `sensitive` says why a bulk unit must keep 8 bits, if it must.
    pub fn latitude(&self, index: usize, menu: &Menu, sensitive: Option<&str>) -> Result<Latitude> {
        let (unit, recipe) = (&self.inventory.units[index], self.recipe);
        let (is_bulk, asked) = (self.is_bulk(unit), recipe.format.map(|format| self.spelt(format)));
        match self.overrides[index] {
            Some((Some(format), rule)) => {
                return self.demand(unit, self.spelt(format), menu, format!("rule {rule} of the recipe"));
            }
            Some((None, rule)) => return Ok(Latitude::kept(format!("rule {rule} of the recipe"))),
            None => {}
        }
        let stored = self.kept_layout(unit);
        let is_narrow = stored.is_some_and(|layout| layout.element.bits() == 4);
        if is_narrow && (!is_bulk || asked.is_none_or(|format| self.is_already(unit, format))) {
            return Ok(Latitude::kept("already 4-bit"));
        }
        let kept = match unit.role {
            _ if is_bulk => None,
            Role::Router => Some("a router's errors change which experts run"),
            Role::SharedBasis => Some("every expert depends on a shared basis"),
            Role::Small => Some("gates are small and sensitive"),
            Role::Other => Some("no rule names it"),
            _ if !recipe.has_budget() => Some("only a budget lowers this role"),
            // llama.cpp also shares embeddings that are quantized.
            _ => unit.pinned.filter(|_| self.destination.gguf.is_none()),
        };
        if let Some(reason) = kept {
            return Ok(Latitude::kept(reason));
        }

        let is_edge = !unit.layer.is_some_and(|layer| self.inner_layers.contains(&layer));
        // Widening what is already 4-bit would gain nothing.
        let floor = sensitive.or(is_edge.then_some("edge layer")).filter(|_| !is_narrow);
        let fitted = |format: Format| self.fit(unit, format, menu, is_bulk && asked == Some(format)).ok();
        let narrow: Vec<_> = self.narrow_formats().into_iter().filter(|_| floor.is_none()).filter_map(fitted).collect();
        let wide = self.wide_formats(floor.is_some()).into_iter().filter(|_| stored.is_none()).filter_map(fitted);
        if is_bulk
            && floor.is_none()
            && narrow.is_empty()
            && (recipe.uniform || asked.is_some() || !menu.allows(unit, None))
        {
            return self.demand(unit, self.narrow_formats()[0], menu, String::new());
        }
        let plain = (menu.allows(unit, None) && !is_narrow).then_some(None);
        let formats = self.mixes(unit, narrow.into_iter().chain(wide).collect());
        let mut options: Vec<_> = formats.into_iter().map(Some).chain(plain).collect();
        let mut reason = floor.unwrap_or_default().to_owned();
        if options.is_empty() {
            return self.demand(
                unit,
                menu.experts[0],
                menu,
                format!("{} needs one format in every layer", self.rules.target),
            );
        }
        let wanted = if floor.is_some() { self.spelt(Format::Int8) } else { self.narrow_formats()[0] };
        if !recipe.has_budget() {
            // FP8 is coarser than INT8 at about its size, so it is a last resort unless it was asked for.
            options.sort_by_key(|format| *format == Some(Format::Fp8.into()) && asked != Some(Format::Fp8));
            options.truncate(1);
            reason = floor.unwrap_or(if recipe.uniform { "--uniform" } else { "the default for this role" }).into();
            if let Err(why) = self.fit(unit, wanted, menu, true) {
                reason += &format!("; not {wanted}: {why}");
            }
        }
        Ok(Latitude { options, wanted: Some(wanted), reason })
    }
}
