//! How KL follows from the errors of several units.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// `KL = damage + flips · √damage`, where damage is proportional to squared error and adds up across units.
///
/// The second term is for routers: how many of their choices flip grows with an error's size, not with its square.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Response {
    /// The weight of the second term.
    pub flips: f64,
}

impl Response {
    /// The response under which units with these KLs alone give `whole` together.
    pub(crate) fn fit(parts: &[f64], whole: f64) -> Self {
        let (mut low, mut high) = (0.0, 2.0 * whole.sqrt());
        for _ in 0..40 {
            let middle = Self { flips: (low + high) / 2.0 };
            *if middle.joint_kl(parts.iter().copied()) > whole * 1.000_001 { &mut low } else { &mut high } =
                middle.flips;
        }
        Self { flips: low }
    }

    /// The KL that this much damage causes.
    pub fn kl(self, damage: f64) -> f64 {
        damage + self.flips * damage.sqrt()
    }

    /// The damage that causes this KL.
    pub fn damage(self, kl: f64) -> f64 {
        if kl > 0.0 { (2.0 * kl / (self.flips + (self.flips.powi(2) + 4.0 * kl).sqrt())).powi(2) } else { 0.0 }
    }

    /// The KL of units together, from that of each alone.
    pub fn joint_kl(self, kls: impl Iterator<Item = f64>) -> f64 {
        self.kl(kls.map(|kl| self.damage(kl)).sum())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fit_recovers_the_weight_of_flips() {
        // Damages of 0.0009 and 0.0016, and so of 0.0025 together, with a weight of 0.02.
        assert!((Response::fit(&[0.0015, 0.0024], 0.0035).flips - 0.02).abs() < 1e-5);
        assert_eq!(Response::fit(&[0.001, 0.002], 0.004).flips, 0.0);
        assert_eq!(Response::fit(&[0.001], 0.001).flips, 0.0);
    }
}
