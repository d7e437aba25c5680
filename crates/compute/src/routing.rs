//! Which experts tokens go to.

use std::any::Any;
use std::ops::Range;

/// How a router chooses experts from its logits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Selection {
    /// Whether scores are a softmax over all experts, and not each one's sigmoid.
    pub softmax: bool,
    /// Whether the chosen scores are divided by their sum.
    pub renormalize: bool,
    /// Experts chosen for each token.
    pub per_token: usize,
    /// The experts form this many equal runs.
    pub groups: usize,
    /// Only this many groups, those with the best two experts, may be chosen from.
    pub kept_groups: usize,
    /// A factor on the final weights.
    pub scale: f32,
}

impl Selection {
    /// Whether it can choose among this many experts.
    pub fn fits(&self, experts: usize) -> bool {
        experts.is_multiple_of(self.groups)
            && self.kept_groups <= self.groups
            && self.per_token <= experts / self.groups * self.kept_groups
    }
}

/// The experts that tokens were sent to.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Routes {
    /// Experts for each token.
    pub per_token: usize,
    /// Each token's experts, best first.
    pub experts: Vec<u32>,
    /// The weight of each.
    pub weights: Vec<f32>,
}

/// [`Routes`] where the device keeps them, so that the host need not wait for them.
pub struct Routing {
    pub(crate) per_token: usize,
    pub(crate) tokens: usize,
    pub(crate) form: Box<dyn Any + Send + Sync>,
}

/// The routes to a run of experts, each of which was given a row of those experts' results.
pub struct Dispatch<'a> {
    pub(crate) routing: &'a Routing,
    pub(crate) experts: Range<usize>,
    pub(crate) form: Box<dyn Any + Send + Sync>,
}

/// What lies behind each row of a [`Dispatch`]. A row of padding names any token and any matrix.
pub struct Placement {
    /// Its token.
    pub tokens: Vec<u32>,
    /// Its matrix within the run.
    pub matrices: Vec<usize>,
}

impl Placement {
    pub(crate) fn of_sorted(tokens: Vec<u32>, ends: &[usize]) -> Self {
        Self { matrices: (0..tokens.len()).map(|row| ends.partition_point(|&end| end <= row)).collect(), tokens }
    }
}

/// What the rows of a routed projection's input are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InputRows {
    /// One for each token.
    Tokens,
    /// Those of the [`Dispatch`].
    Dispatched,
}
