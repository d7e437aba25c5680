//! What a report holds. `formats/report.schema.json` is made from these types.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use latentq_checkpoint::read_json;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// How a candidate differs from its source. KL is KL(source ‖ candidate) in nats. An error is the size of a
/// difference over the size of the source's value, estimated from a random projection.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Report {
    /// The version of this file's format.
    pub format_version: u32,
    /// The program that wrote it, and its version.
    pub producer: String,
    /// The figures of all windows together.
    #[serde(flatten)]
    pub overall: Figures,
    /// The model that sets the standard.
    pub source: Identity,
    /// The model that is judged.
    pub candidate: Identity,
    /// How it was measured.
    pub setup: Setup,
    /// The parts most likely to have caused the drift, likeliest first.
    pub suspects: Vec<Suspect>,
    /// The figures of each domain.
    pub domains: Vec<Slice>,
    /// The figures of each text.
    pub texts: Vec<Slice>,
    /// The positions with the largest KL.
    pub worst: Vec<Position>,
    /// Drift along one long sequence.
    pub context: LongContext,
    /// The embedding, each layer and the head. Empty if the two models are built differently.
    pub layers: Vec<Layer>,
    /// What each model made of each probe.
    pub probes: Vec<Probe>,
    /// Each window's figures, which the gate pairs with a baseline's.
    pub windows: Vec<Window>,
}

/// The figures of some windows.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Figures {
    /// The mean KL over positions.
    pub kl: f64,
    /// A 95% confidence interval of that mean, from the spread of the windows. One window gives none.
    pub kl_interval: Option<[f64; 2]>,
    /// The median KL of a position.
    pub kl_median: f64,
    /// The 99th percentile.
    pub kl_p99: f64,
    /// The largest.
    pub kl_max: f64,
    /// The share of positions at which both find the same token most likely.
    pub top1: f64,
    /// The candidate's perplexity.
    pub perplexity: f64,
    /// The source's.
    pub source_perplexity: f64,
    /// The number of positions.
    pub tokens: usize,
}

/// One of the two models.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Identity {
    /// Its folder's name or its Hub id.
    pub name: String,
    /// Its family.
    pub family: String,
    /// The hash of its config and tensors.
    pub fingerprint: String,
    /// The hash of its vocabulary and of how it splits a fixed text, if it comes with a tokenizer.
    pub tokenizer: Option<String>,
    /// The total size of its weight files.
    pub bytes: u64,
    /// What a 16-bit cache grows by with each token.
    pub cache_bytes_per_token: u64,
    /// A sequence's fixed recurrent state, in F32.
    pub state_bytes_per_sequence: u64,
}

/// How a report was measured.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Setup {
    /// The device.
    pub device: String,
    /// Whether the source's side came from a reference file.
    pub from_reference: bool,
    /// Tokens in each window.
    pub length: usize,
    /// The hash of the windows' token ids.
    pub text_hash: String,
    /// The hash of the probes' token ids.
    pub probes_hash: String,
}

/// A part of the model that may be to blame.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Suspect {
    /// `embedding`, `layer N` or `head`.
    pub name: String,
    /// The evidence.
    pub reason: String,
}

/// The windows of one text or domain.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Slice {
    /// The text or domain.
    pub name: String,
    /// Its figures.
    #[serde(flatten)]
    pub figures: Figures,
}

/// One window.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Window {
    /// The domain of its text.
    pub domain: String,
    /// Its mean KL.
    pub kl: f64,
    /// Its top-1 agreement.
    pub top1: f64,
    /// The candidate's mean negative log-probability of the next token.
    pub loss: f64,
}

/// A position at which the two models disagree.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Position {
    /// The text that it is in.
    pub text: String,
    /// Its window, from 0.
    pub window: usize,
    /// Its place in the window, from 0.
    pub position: usize,
    /// Its KL.
    pub kl: f64,
    /// The text up to and including its token.
    pub context: String,
    /// The source's most likely next token.
    pub source_token: String,
    /// The candidate's.
    pub candidate_token: String,
}

/// Drift along one long sequence.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct LongContext {
    /// The hash of its token ids.
    pub text_hash: String,
    /// Runs of positions, each ending twice as far in as the one before.
    pub spans: Vec<Span>,
    /// The drift of each recurrent state.
    pub states: Vec<StateDrift>,
    /// The mean KL of each run of 128 positions, which the gate pairs with a baseline's.
    pub stretches: Vec<f64>,
}

/// A run of positions in the long sequence.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Span {
    /// Its first position.
    pub start: usize,
    /// The position after its last.
    pub end: usize,
    /// Its mean KL.
    pub kl: f64,
    /// Its top-1 agreement.
    pub top1: f64,
}

/// The drift of one layer's recurrent state.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct StateDrift {
    /// The layer.
    pub layer: usize,
    /// The state's error at the end of each span.
    pub errors: Vec<f64>,
}

/// The embedding, a layer or the head.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Layer {
    /// `embedding`, `layer N` or `head`.
    pub name: String,
    /// Its number, if it is a layer.
    pub layer: Option<usize>,
    /// The kinds of its blocks.
    pub blocks: Vec<String>,
    /// The error of the hidden state after it, which includes what earlier layers caused.
    pub hidden_error: f64,
    /// The sum of the KL that the candidate's plan predicted for its units, if it predicted any.
    pub predicted_kl: Option<f64>,
    /// The KL of the source with this part alone taken from the candidate. A reference file cannot give it.
    pub observed_kl: Option<f64>,
    /// Its matrices that fell back to a plain scale search, if the candidate's manifest records its calibration.
    pub failed_factorizations: Option<usize>,
    /// Its weights.
    pub units: Vec<UnitDrift>,
    /// Where its tokens went, if it has routed experts.
    pub routing: Option<Routing>,
}

/// Weights that share a format: a layer's experts, an MLP, or projections that engines fuse.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct UnitDrift {
    /// Its name in the source.
    pub unit: String,
    /// What it does in the model.
    pub role: String,
    /// Its format or plain type in the candidate.
    pub format: String,
    /// Its size in the candidate.
    pub bytes: u64,
    /// The error of its weights.
    pub error: f64,
    /// The largest error of any one of its matrices.
    pub worst_error: f64,
    /// Among routed experts, the one that has that matrix.
    pub worst_expert: Option<usize>,
}

/// How a layer's choice of experts changed.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Routing {
    /// The share of the source's choices that the candidate made too.
    pub agreement: f64,
    /// The tokens that the source sent to each expert.
    pub source_load: Vec<u32>,
    /// The same for the candidate.
    pub candidate_load: Vec<u32>,
    /// Experts that no calibration token reached, if the candidate's manifest records its calibration.
    pub unreached_experts: Option<Vec<usize>>,
}

/// What a probe tests.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum ProbeKind {
    /// Recalling a fact from far back.
    Needle,
    /// Repeating a passage word for word.
    Copy,
    /// Using a name that earlier code defined.
    Symbol,
    /// Calling the right tool with the right arguments.
    ToolCall,
    /// Admitting that a tool's result lacks the answer.
    MissingAnswer,
    /// Deciding whether to refuse a request.
    Refusal,
}

/// What a probe says about the candidate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum ProbeStatus {
    /// It does what the source does.
    Passed,
    /// It does not, but the answer's probability changed by less than a factor of two.
    Borderline,
    /// It does not.
    Failed,
    /// The source cannot do the probe.
    Uninformative,
}

/// One probe, source beside candidate.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Probe {
    /// What it tests.
    pub kind: ProbeKind,
    /// Its name.
    pub name: String,
    /// Where the fact was, if it is a needle.
    pub needle: Option<Needle>,
    /// What it says about the candidate.
    pub status: ProbeStatus,
    /// What the source did.
    pub source: Attempt,
    /// What the candidate did.
    pub candidate: Attempt,
}

/// Where a needle was hidden.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Needle {
    /// The length of the sequence, roughly, in tokens.
    pub length: usize,
    /// How far into it, from 0 to 1.
    pub depth: f64,
}

/// One model's go at a probe. The answers of a refusal probe are the ways in which a refusal begins.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Attempt {
    /// Whether greedy decoding gives one of the probe's answers.
    pub answers: bool,
    /// The probability of giving one of them.
    pub probability: f64,
    /// What greedy decoding gives, up to the first token that leaves the answers.
    pub output: String,
}

impl Report {
    /// The version that this build writes.
    pub const VERSION: u32 = 1;

    /// Reads the JSON form. A figure that is missing or not a number is an error.
    pub fn read(path: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            format_version: u32,
        }
        const REMEDY: &str = "expected a report that `latentq eval -o FILE.json` wrote";
        let Versioned { format_version } = read_json(path).context(REMEDY)?;
        ensure!(
            format_version == Self::VERSION,
            "{} has format version {format_version}, not {}; run this build's `latentq eval` again",
            path.display(),
            Self::VERSION
        );
        // On their own first, since an error inside a flattened structure would not say where it is.
        read_json::<Figures>(path).and_then(|_| read_json(path)).context(REMEDY)
    }
}

impl Identity {
    /// What an engine holds for one sequence of this many tokens.
    pub fn cache_bytes(&self, tokens: u64) -> u64 {
        self.state_bytes_per_sequence + tokens * self.cache_bytes_per_token
    }
}

impl UnitDrift {
    /// Whether every token's path through the experts depends on it, so that it is never quantized by default.
    pub fn is_protected(&self) -> bool {
        ["router", "shared-basis"].contains(&self.role.as_str())
    }
}

impl Routing {
    /// The share of the load that moved to other experts.
    pub fn load_shift(&self) -> f64 {
        let moved = self.source_load.iter().zip(&self.candidate_load).map(|(a, b)| f64::from(a.saturating_sub(*b)));
        moved.sum::<f64>() / self.source_load.iter().copied().map(f64::from).sum::<f64>()
    }
}

impl std::fmt::Display for ProbeKind {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.serialize(formatter)
    }
}

impl std::fmt::Display for ProbeStatus {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.serialize(formatter)
    }
}
