//! What a gate asks of a report.

use std::path::Path;

use anyhow::{Context, Result};
use latentq_calibration::DEFAULT_POLICY;
use latentq_checkpoint::read_toml_text;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, de};

/// A gate's policy. What it leaves out is not checked.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Policy {
    /// Limits on the report itself.
    pub limits: Limits,
    /// How much worse than a baseline report it may be.
    pub regression: Regression,
}

/// Limits on a report.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Limits {
    /// The largest mean KL.
    #[serde(deserialize_with = "bound")]
    pub max_kl: Option<f64>,
    /// The largest 99th percentile of KL.
    #[serde(deserialize_with = "bound")]
    pub max_kl_p99: Option<f64>,
    /// The largest mean KL of any domain.
    #[serde(deserialize_with = "bound")]
    pub max_domain_kl: Option<f64>,
    /// The largest mean KL of any span of the long sequence.
    #[serde(deserialize_with = "bound")]
    pub max_context_kl: Option<f64>,
    /// The least top-1 agreement.
    #[serde(deserialize_with = "bound")]
    pub min_top1: Option<f64>,
    /// The most that perplexity may exceed the source's, as a share of it.
    #[serde(deserialize_with = "bound")]
    pub max_perplexity_increase: Option<f64>,
    /// The largest error of any recurrent state.
    #[serde(deserialize_with = "bound")]
    pub max_state_error: Option<f64>,
    /// The largest error of any matrix.
    #[serde(deserialize_with = "bound")]
    pub max_weight_error: Option<f64>,
    /// The least routing agreement of any layer.
    #[serde(deserialize_with = "bound")]
    pub min_routing_agreement: Option<f64>,
    /// The most experts that calibration may have missed.
    pub max_unreached_experts: Option<u32>,
    /// The most matrices that may have fallen back to a plain scale search.
    pub max_failed_factorizations: Option<u32>,
    /// The most probes that may fail.
    pub max_failed_probes: Option<u32>,
    /// The largest size of the weight files.
    pub max_bytes: Option<u64>,
}

/// How much worse than its baseline a report may be.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Regression {
    /// The rise in mean KL, as a share of the baseline's.
    #[serde(deserialize_with = "bound")]
    pub kl: Option<f64>,
    /// The same in any one domain.
    #[serde(deserialize_with = "bound")]
    pub domain_kl: Option<f64>,
    /// The same over the long sequence.
    #[serde(deserialize_with = "bound")]
    pub context_kl: Option<f64>,
    /// The fall in top-1 agreement, where 0.01 is one point.
    #[serde(deserialize_with = "bound")]
    pub top1: Option<f64>,
    /// The rise in perplexity, as a share of the baseline's.
    #[serde(deserialize_with = "bound")]
    pub perplexity: Option<f64>,
    /// The rise in any unit's worst weight error, as a share of the baseline's.
    #[serde(deserialize_with = "bound")]
    pub weight_error: Option<f64>,
    /// The fall in any layer's routing agreement, where 0.01 is one point.
    #[serde(deserialize_with = "bound")]
    pub routing_agreement: Option<f64>,
    /// The number of probes that passed in the baseline and now fail.
    pub probes: Option<u32>,
    /// The rise in the size of the weight files, as a share of the baseline's.
    #[serde(deserialize_with = "bound")]
    pub bytes: Option<f64>,
}

/// TOML has `nan` and `inf`, which would make a check that means nothing.
fn bound<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<f64>, D::Error> {
    match f64::deserialize(deserializer)? {
        value if value.is_finite() && value >= 0.0 => Ok(Some(value)),
        _ => Err(de::Error::custom("expected a finite number that is not negative")),
    }
}

impl Policy {
    /// The policy that applies when none is given.
    pub fn built_in() -> Self {
        toml::from_str(DEFAULT_POLICY).expect("the default policy is valid")
    }

    /// Reads a TOML file.
    pub fn read(path: &Path) -> Result<Self> {
        toml::from_str(&read_toml_text(path)?).with_context(|| format!("{} is not a valid policy", path.display()))
    }
}
