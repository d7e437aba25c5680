//! The multiple-choice knapsack: one option for each item, by dynamic programming over the Pareto frontier.

/// The frontier is exact up to this many points, and thinned evenly past it.
const MAX_POINTS: usize = 4096;

/// What an option, or a whole selection, costs.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Price {
    pub bytes: u64,
    pub damage: f64,
}

#[derive(Clone, Copy, Default)]
struct Point {
    price: Price,
    parent: u32,
    option: u32,
}

/// The selections that no other beats in both bytes and damage, from the smallest to the least damaged.
pub struct Frontier {
    steps: Vec<Vec<Point>>,
}

impl Frontier {
    /// Every item needs at least one option.
    pub fn new(items: &[Vec<Price>]) -> Self {
        let mut steps = vec![vec![Point::default()]];
        for options in items {
            let before = &steps[steps.len() - 1];
            let extend = |(option, added): (u32, &Price)| {
                let sum =
                    |price: Price| Price { bytes: price.bytes + added.bytes, damage: price.damage + added.damage };
                (0..)
                    .zip(before)
                    .map(|(parent, point)| Point { price: sum(point.price), parent, option })
                    .collect::<Vec<_>>()
            };
            let mut points: Vec<_> = (0..).zip(options).flat_map(extend).collect();
            points.sort_by(|a, b| a.price.bytes.cmp(&b.price.bytes).then(a.price.damage.total_cmp(&b.price.damage)));
            points.dedup_by(|later, kept| later.price.damage >= kept.price.damage);
            steps.push(thinned(points));
        }
        Self { steps }
    }

    pub fn prices(&self) -> impl DoubleEndedIterator<Item = Price> + ExactSizeIterator {
        self.steps[self.steps.len() - 1].iter().map(|point| point.price)
    }

    /// The option of each item at one of [`Frontier::prices`].
    pub fn selection(&self, mut index: usize) -> Vec<usize> {
        let mut options = vec![0; self.steps.len() - 1];
        for (option, step) in options.iter_mut().zip(&self.steps[1..]).rev() {
            (*option, index) = (step[index].option as usize, step[index].parent as usize);
        }
        options
    }
}

/// Keeps both ends and, of each run between, the point that lies furthest below the frontier's local slope.
fn thinned(points: Vec<Point>) -> Vec<Point> {
    if points.len() <= MAX_POINTS {
        return points;
    }
    let (last, run) = (points.len() - 1, points.len().div_ceil(MAX_POINTS));
    let best = |start: usize| {
        let (left, right) = (points[start.saturating_sub(8 * run)].price, points[last.min(start + 9 * run)].price);
        let slope = (left.damage - right.damage) / (right.bytes - left.bytes) as f64;
        let value = |point: &&Point| point.price.damage + slope * (point.price.bytes - left.bytes) as f64;
        points[start..last.min(start + run)].iter().min_by(|a, b| value(a).total_cmp(&value(b))).copied()
    };
    [points[0]].into_iter().chain((1..last).step_by(run).filter_map(best)).chain([points[last]]).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn total(items: &[Vec<Price>], selection: &[usize]) -> Price {
        let chosen = || items.iter().zip(selection).map(|(options, &option)| options[option]);
        Price { bytes: chosen().map(|price| price.bytes).sum(), damage: chosen().map(|price| price.damage).sum() }
    }

    fn every_total(items: &[Vec<Price>]) -> Vec<Price> {
        items.iter().fold(vec![Price::default()], |totals, options| {
            totals
                .iter()
                .flat_map(|sum| {
                    options
                        .iter()
                        .map(|price| Price { bytes: sum.bytes + price.bytes, damage: sum.damage + price.damage })
                })
                .collect()
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(7), ..ProptestConfig::default() })]

        #[test]
        fn matches_brute_force(
            items in prop::collection::vec(prop::collection::vec((1u64..500, 0u32..1000), 1..5), 1..7),
            budget in 0u64..2500,
        ) {
            let price = |(bytes, damage)| Price { bytes, damage: f64::from(damage) };
            let items: Vec<Vec<_>> = items.into_iter().map(|options| options.into_iter().map(price).collect()).collect();
            let (frontier, totals) = (Frontier::new(&items), every_total(&items));

            let least_damage = totals.iter().filter(|sum| sum.bytes <= budget).map(|sum| sum.damage).reduce(f64::min);
            let found = frontier.prices().rposition(|price| price.bytes <= budget).map(|at| total(&items, &frontier.selection(at)));
            prop_assert_eq!(found.map(|sum| sum.damage), least_damage);
            prop_assert!(found.is_none_or(|sum| sum.bytes <= budget));

            let fewest_bytes = totals.iter().filter(|sum| sum.damage <= budget as f64).map(|sum| sum.bytes).min();
            prop_assert_eq!(frontier.prices().find(|price| price.damage <= budget as f64).map(|price| price.bytes), fewest_bytes);
        }
    }

    #[test]
    fn thinning_stays_near_the_linear_bound() {
        let noise = |at: usize| (at as f64 * 0.618_034).fract() + 0.2;
        let options = |item: usize| {
            [4.25, 4.5, 8.5, 16.0].map(|bits| Price {
                bytes: (bits * 1e6 * noise(item)) as u64,
                damage: noise(item * 7 + 1) * 4f64.powf(-bits),
            })
        };
        let items: Vec<_> = (0..200).map(|item| options(item).to_vec()).collect();
        let frontier = Frontier::new(&items);
        // The best selection under a price for bytes is on the true frontier.
        for rate in [1e-11, 1e-10, 1e-9] {
            let value = |price: &Price| price.damage + rate * price.bytes as f64;
            let selection: Vec<_> = items
                .iter()
                .map(|options| (0..4).min_by(|&a, &b| value(&options[a]).total_cmp(&value(&options[b]))).unwrap())
                .collect();
            let optimum = total(&items, &selection);
            let found = frontier.prices().rfind(|price| price.bytes <= optimum.bytes + optimum.bytes / 1000).unwrap();
            assert!(found.damage <= optimum.damage * 1.01, "{found:?} against {optimum:?}");
        }
    }
}
