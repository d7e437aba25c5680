//! The precision policy: which formats each unit may have, and why.

use anyhow::{Result, bail};
use latentq_codec::Format;
use latentq_export::{LoadRules, Menu, Severity};
use latentq_model::{Inventory, Role, Unit};

use super::overrides::{self, Override};
use crate::Recipe;
use crate::destination::Destination;

/// The formats that a unit may have, where none means the source's bytes.
#[derive(Clone, Debug)]
pub struct Latitude {
    pub options: Vec<Option<Format>>,
    /// Why it is limited so. It is empty when only the budget decides.
    pub reason: String,
}

impl Latitude {
    fn only(format: Option<Format>, reason: impl Into<String>) -> Self {
        Self { options: vec![format], reason: reason.into() }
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

    pub fn is_bulk(&self, unit: &Unit) -> bool {
        unit.role == self.bulk_role
    }

    /// Why the unit cannot have this format. The planner is stricter with itself than with what a user asks for.
    fn refusal(&self, unit: &Unit, format: Format, menu: &Menu, asked: bool) -> Option<String> {
        let objection = self.rules.objection(self.inventory, unit, format);
        let objection = objection.filter(|objection| {
            objection.severity == Severity::Refused || (objection.severity == Severity::Avoided && !asked)
        });
        let off_menu = || {
            (!menu.allows(unit, Some(format)))
                .then(|| format!("{} cannot load it beside the other formats", self.rules.target))
        };
        let in_gguf = || {
            let gguf = self.destination.gguf.as_ref()?;
            unit.linears().into_iter().find_map(|linear| gguf.objection(linear, format)).map(String::from)
        };
        objection.map(|objection| objection.reason).or_else(in_gguf).or_else(off_menu)
    }

    fn demand(&self, unit: &Unit, format: Format, menu: &Menu, reason: String) -> Result<Latitude> {
        if unit.first().layout().and_then(Format::of_layout) == Some(format) {
            return Ok(Latitude::only(None, format!("already {format}")));
        }
        match self.refusal(unit, format, menu, true) {
            Some(why) => bail!("`{}` cannot be {format}: {why}; choose another format or --target", unit.name),
            None => Ok(Latitude::only(Some(format), reason)),
        }
    }

    /// The 4-bit formats that the planner may use, in order of preference.
    fn narrow_formats(&self) -> Vec<Format> {
        match self.recipe.format.or(self.recipe.rounds_activations().then_some(Format::Nvfp4)) {
            Some(format) => vec![format],
            None => vec![Format::Nvfp4, Format::Int4G32, Format::Mxfp4, Format::Int4G64, Format::Int4G128],
        }
    }

    /// `sensitive` says why a bulk unit must keep 8 bits, if it must.
    pub fn latitude(&self, index: usize, menu: &Menu, sensitive: Option<&str>) -> Result<Latitude> {
        let (unit, recipe) = (&self.inventory.units[index], self.recipe);
        let is_bulk = self.is_bulk(unit);
        match self.overrides[index] {
            Some((Some(format), rule)) => return self.demand(unit, format, menu, format!("rule {rule} of the recipe")),
            Some((None, rule)) => return Ok(Latitude::only(None, format!("rule {rule} of the recipe"))),
            None => {}
        }
        let stored = unit.first().layout();
        let is_narrow = stored.is_some_and(|layout| layout.element.bits() == 4);
        if is_narrow && (!is_bulk || recipe.format.is_none() || stored.and_then(Format::of_layout) == recipe.format) {
            return Ok(Latitude::only(None, "already 4-bit"));
        }
        let kept = match unit.role {
            _ if is_bulk => None,
            Role::Router => Some("a router's errors change which experts run"),
            Role::SharedBasis => Some("every expert depends on a shared basis"),
            Role::Small => Some("gates are small and sensitive"),
            Role::Other => Some("no rule names it"),
            _ if !recipe.has_budget() => Some("only a budget lowers this role"),
            _ => unit.pinned,
        };
        if let Some(reason) = kept {
            return Ok(Latitude::only(None, reason));
        }

        let is_edge = !unit.layer.is_some_and(|layer| self.inner_layers.contains(&layer));
        // Widening what is already 4-bit would gain nothing.
        let floor = sensitive.or(is_edge.then_some("edge layer")).filter(|_| !is_narrow);
        let usable =
            |format: &Format| self.refusal(unit, *format, menu, is_bulk && recipe.format == Some(*format)).is_none();
        let narrow: Vec<_> = self.narrow_formats().into_iter().filter(|_| floor.is_none()).filter(usable).collect();
        let wide: Vec<_> =
            [Format::Int8, Format::Fp8].into_iter().filter(|_| stored.is_none()).filter(usable).collect();
        if is_bulk
            && floor.is_none()
            && narrow.is_empty()
            && (recipe.uniform || recipe.format.is_some() || !menu.allows(unit, None))
        {
            return self.demand(unit, self.narrow_formats()[0], menu, String::new());
        }
        let plain = (menu.allows(unit, None) && !is_narrow).then_some(None);
        let mut options: Vec<_> = narrow.iter().chain(&wide).copied().map(Some).chain(plain).collect();
        let mut reason = floor.unwrap_or_default().to_owned();
        if options.is_empty() {
            return self.demand(
                unit,
                menu.experts[0],
                menu,
                format!("{} needs one format in every layer", self.rules.target),
            );
        }
        if !recipe.has_budget() {
            // FP8 is coarser than INT8 at about its size, so it is a last resort unless it was asked for.
            options.sort_by_key(|format| *format == Some(Format::Fp8) && recipe.format != *format);
            options.truncate(1);
            let preferred = if floor.is_some() { Format::Int8 } else { self.narrow_formats()[0] };
            reason = floor.unwrap_or(if recipe.uniform { "--uniform" } else { "the default for this role" }).into();
            if let Some(why) = self.refusal(unit, preferred, menu, true) {
                reason += &format!("; not {preferred}: {why}");
            }
        }
        Ok(Latitude { options, reason })
    }
}
