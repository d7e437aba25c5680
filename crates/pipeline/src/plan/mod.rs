//! Chooses a format for each unit, under the policy, the target's rules and the budget.

mod costs;
mod explain;
mod knapsack;
mod overrides;
mod policy;

use std::collections::HashMap;

use anyhow::{Result, bail};
use latentq_checkpoint::manifest::Choice;
use latentq_codec::Format;
use latentq_export::Menu;
use latentq_model::Unit;

use self::costs::Costs;
use self::knapsack::{Frontier, Price};
use self::policy::{Latitude, Policy};
use crate::output::Destination;
use crate::solver::UnitFormat;
use crate::{Bytes, Sensitivity};

/// A bulk unit whose KL for each byte is this many times the median keeps 8 bits.
const OUTLIER_FACTOR: f64 = 4.0;

/// A format for each unit.
pub struct Plan {
    /// None keeps the source's bytes.
    pub formats: Vec<Option<UnitFormat>>,
    pub choices: Vec<Choice>,
    /// The exact size of the weight files.
    pub bytes: u64,
    pub predicted_kl: Option<f64>,
    /// What the target may not like about it.
    pub warnings: Vec<String>,
}

pub struct Planner<'a> {
    policy: Policy<'a>,
    size_limit: Option<u64>,
}

impl<'a> Planner<'a> {
    /// Fails now on whatever no measurement could fix.
    pub fn new(destination: &'a Destination<'a>) -> Result<Self> {
        let (recipe, parameters) = (destination.recipe, || destination.parameters() as f64);
        let size_limit = recipe.size.map(|size| size.0).or(recipe.bits.map(|bits| (bits * parameters() / 8.0) as u64));
        let planner = Self { policy: Policy::new(destination)?, size_limit };
        if let (Some(limit), Some(least)) = (size_limit, planner.least_bytes()?)
            && least > limit
        {
            let without_edges = Self { policy: planner.policy.without_edges(), size_limit }.least_bytes()?;
            let lower = without_edges
                .filter(|&bytes| bytes < least)
                .map(|bytes| format!(", or pass --edge-layers 0, for {bytes}"));
            let target = recipe.target.map(|target| format!(" that {target} loads"));
            bail!(
                "{limit} bytes is too few: the least{} is {least} bytes ({}, {:.3} bits a parameter); raise the budget{}",
                target.unwrap_or_default(),
                Bytes(least),
                least as f64 * 8.0 / parameters(),
                lower.unwrap_or_default()
            );
        }
        Ok(planner)
    }

    fn units(&self) -> &'a [Unit] {
        &self.policy.inventory.units
    }

    /// The formats that the target has.
    pub fn formats(&self) -> Vec<Format> {
        self.policy.rules.formats()
    }

    fn size(&self, formats: &[Option<UnitFormat>]) -> Result<u64> {
        self.policy.destination.bytes(formats)
    }

    /// What each unit may be, under each of the target's menus that the request fits.
    fn latitudes(&self, sensitive: &HashMap<usize, String>) -> Result<Vec<Vec<Latitude>>> {
        let under = |menu: &Menu| {
            (0..self.units().len())
                .map(|at| self.policy.latitude(at, menu, sensitive.get(&at).map(String::as_str)))
                .collect()
        };
        let (fit, unfit): (Vec<Result<_>>, _) =
            self.policy.rules.menus(self.policy.inventory).iter().map(under).partition(Result::is_ok);
        // The clearest error is one that does not blame the menu.
        let unfit = unfit
            .into_iter()
            .min_by_key(|result| result.as_ref().is_err_and(|error| error.to_string().contains("beside")));
        if fit.is_empty() { unfit.into_iter().collect() } else { fit.into_iter().collect() }
    }

    fn tensor_bytes(&self, unit: &Unit, format: Option<UnitFormat>) -> u64 {
        match (&self.policy.destination.gguf, format) {
            (Some(gguf), _) => gguf.unit_bytes(unit, format),
            (None, Some(format)) => format.bytes(unit, self.policy.inventory.scalar()),
            (None, None) => unit.bytes(),
        }
    }

    /// With an allowance for each tensor's line in a folder's headers.
    fn bytes(&self, unit: &Unit, format: Option<UnitFormat>) -> u64 {
        let (name, matrices) = (
            unit.first().module.len() as u64,
            unit.linears().iter().map(|linear| linear.parts().len() as u64).sum::<u64>(),
        );
        let tensors = match format.map(|format| format.first) {
            _ if self.policy.destination.gguf.is_some() => 0,
            Some(format) if format == Format::Nvfp4 || format.element().is_integer() => 3,
            Some(_) => 2,
            None => 1,
        };
        self.tensor_bytes(unit, format) + matrices * tensors * (name + 84)
    }

    fn leaves_any_quantized(&self, formats: &[Option<UnitFormat>]) -> bool {
        self.units()
            .iter()
            .zip(formats)
            .any(|(unit, format)| format.is_some() || self.policy.kept_layout(unit).is_some())
    }

    fn least_bytes(&self) -> Result<Option<u64>> {
        let smallest = |(unit, latitude): (&Unit, &Latitude)| {
            latitude.options.iter().copied().min_by_key(|&format| self.bytes(unit, format)).flatten()
        };
        let menus = self.latitudes(&HashMap::new())?;
        let size = |menu: &Vec<Latitude>| self.size(&self.units().iter().zip(menu).map(smallest).collect::<Vec<_>>());
        let sizes = menus.iter().filter(|_| self.size_limit.is_some()).map(size);
        Ok(sizes.collect::<Result<Vec<_>>>()?.into_iter().min())
    }

    /// The units whose sensitivity bears on the plan or its prediction.
    pub fn units_to_measure(&self) -> Result<Vec<&'a Unit>> {
        let menus = self.latitudes(&HashMap::new())?;
        let may_change = |at: usize| {
            !self.policy.recipe.uniform && menus.iter().any(|menu| menu[at].options.iter().any(Option::is_some))
        };
        Ok(self.units().iter().enumerate().filter(|(at, _)| may_change(*at)).map(|(_, unit)| unit).collect())
    }

    fn sensitive_units(&self, costs: &Costs) -> HashMap<usize, String> {
        let bulk = self
            .units()
            .iter()
            .enumerate()
            .filter(|(_, unit)| self.policy.is_bulk(unit) && !self.policy.recipe.uniform);
        let mut rates: Vec<_> = bulk
            .filter_map(|(at, unit)| Some((at, costs.kl(unit, Format::Nvfp4.into())? / unit.size() as f64)))
            .collect();
        rates.sort_by(|a, b| a.1.total_cmp(&b.1));
        let median = rates.get(rates.len() / 2).map_or(0.0, |(_, rate)| *rate);
        let outliers = rates.into_iter().filter(|(_, rate)| median > 0.0 && *rate > OUTLIER_FACTOR * median);
        outliers
            .map(|(at, rate)| (at, format!("sensitive: {:.1} times the median KL per byte", rate / median)))
            .collect()
    }

    /// The best formats within one menu, and their price, if any fit the size limit.
    fn choose(
        &self,
        latitudes: &[Latitude],
        costs: &Costs,
        kl_limit: Option<f64>,
    ) -> Result<Option<(Vec<Option<UnitFormat>>, Price)>> {
        let prices = |(unit, latitude): (&Unit, &Latitude)| {
            let price = |&format| {
                Ok(Price {
                    bytes: self.bytes(unit, format),
                    damage: costs
                        .damage(unit, format)
                        .or_else(|error| if latitude.options.len() == 1 { Ok(0.0) } else { Err(error) })?,
                })
            };
            latitude.options.iter().map(price).collect::<Result<Vec<_>>>()
        };
        let frontier = Frontier::new(&self.units().iter().zip(latitudes).map(prices).collect::<Result<Vec<_>>>()?);
        let formats = |at: usize| {
            frontier
                .selection(at)
                .into_iter()
                .zip(latitudes)
                .map(|(option, latitude)| latitude.options[option])
                .collect::<Vec<_>>()
        };
        let prices: Vec<_> = frontier.prices().collect();
        let mut at = prices.len() - 1;
        // The least damaged point may change nothing at all, which is no plan.
        if at > 0 && formats(at).iter().all(Option::is_none) && self.size_limit.is_none() {
            at -= 1;
        }
        if let Some(limit) = kl_limit.filter(|_| self.size_limit.is_none()) {
            at = at.min(prices.partition_point(|price| price.damage > costs.damage_of(limit)));
        }
        if let Some(limit) = self.size_limit {
            // Headers are estimated in the prices, so the exact size decides.
            let fixed = self.size(&formats(0))?.saturating_sub(prices[0].bytes);
            at = prices.partition_point(|price| price.bytes + fixed <= limit).saturating_sub(1);
            while let Some(excess) = self.size(&formats(at))?.checked_sub(limit).filter(|&excess| excess > 0) {
                let Some(before) = at.checked_sub(1) else { return Ok(None) };
                at = before
                    .min(prices.partition_point(|price| price.bytes + excess <= prices[at].bytes).saturating_sub(1));
            }
        }
        Ok(Some((formats(at), prices[at])))
    }

    /// `kl_limit` is on the prediction.
    pub fn plan(&self, sensitivity: Option<&Sensitivity>, kl_limit: Option<f64>) -> Result<Plan> {
        let costs = Costs::new(sensitivity);
        // Sensitive layers keep their bits unless the budget cannot pay for that.
        for sensitive in [self.sensitive_units(&costs), HashMap::new()] {
            let mut candidates = Vec::new();
            for latitudes in self.latitudes(&sensitive)? {
                candidates.extend(
                    self.choose(&latitudes, &costs, kl_limit)?.map(|(formats, price)| (formats, price, latitudes)),
                );
            }
            // Under a menu whose format suits no layer, a plan would change nothing and so do no damage.
            if self.size_limit.is_none() && candidates.iter().any(|(formats, ..)| self.leaves_any_quantized(formats)) {
                candidates.retain(|(formats, ..)| self.leaves_any_quantized(formats));
            }
            let badness = |(formats, price, _): &(Vec<Option<UnitFormat>>, Price, _)| match (self.size_limit, kl_limit)
            {
                (Some(_), _) => (0, price.damage),
                (_, Some(limit)) => (usize::from(price.damage > costs.damage_of(limit)), price.bytes as f64),
                _ => (
                    formats.iter().filter(|format| format.is_none_or(|format| format.bits() > 4)).count(),
                    price.damage,
                ),
            };
            if let Some((formats, _, latitudes)) =
                candidates.into_iter().min_by(|a, b| badness(a).partial_cmp(&badness(b)).expect("prices are numbers"))
            {
                return self.explain(formats, &latitudes, &costs);
            }
        }
        bail!("no plan fits the budget; raise it")
    }
}
