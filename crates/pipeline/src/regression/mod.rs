//! Measures a regression report.
//!
//! An exam is the tokens that both models are given, and a profile is what one model makes of it, in a compact form.
//! A reference file holds an exam, the source's profile and a sample of its predictions, so that a report is put
//! together in the same way with the source or without it.

mod context;
mod damage;
mod exam;
mod figures;
mod layers;
mod probes;
mod profile;
mod reference;
mod sampled;
mod sketch;
mod trace;
mod weights;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use latentq_compute::{Device, Divergence, Precision};
use latentq_model::{Model, Resident, Run};
use latentq_report::{Form, Report, Setup, suspects};
use latentq_text::Tokenizer;

use self::exam::Exam;
use self::profile::Profile;
use self::reference::Reference;
use crate::forward::compare::{compare_finished, compare_wave, wave_tokens};
use crate::forward::footprint;
use crate::forward::pass::shrinking;
use crate::host::memory;
use crate::{DeviceOptions, Events, PRODUCER, write_atomically};

/// A model, and what a report calls it.
#[derive(Clone, Copy)]
pub struct Named<'a> {
    /// A Hub id, or a folder, of which only the last part is kept.
    pub name: &'a str,
    /// The model.
    pub model: &'a Model,
}

/// What the models are given. No default depends on the device, so reports from any two can be compared.
#[derive(clap::Args, Clone, Debug, Default, PartialEq)]
#[command(next_help_heading = "Text and probes")]
pub struct Material {
    /// Text, JSONL or Parquet; repeatable [default: the built-in evaluation text]
    #[arg(long, value_name = "FILE")]
    pub text: Vec<PathBuf>,
    /// Windows to score [default: to suit the model]
    #[arg(long, value_name = "N")]
    pub windows: Option<usize>,
    /// Tokens in each window [default: 512]
    #[arg(long, value_name = "N")]
    pub length: Option<usize>,
    /// Tokens in the long sequence and the longest needle probe, such as 32768 [default: 4096]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(2..=1 << 20))]
    pub context: Option<u32>,
    /// A TOML file of probes, which replace the built-in ones of the same kinds; repeatable
    #[arg(long, value_name = "FILE")]
    pub probes: Vec<PathBuf>,
    /// Run no probes
    #[arg(long, conflicts_with = "probes")]
    pub no_probes: bool,
}

/// What `eval` can be told.
#[derive(clap::Args, Clone, Debug, Default)]
pub struct Options {
    /// The most tokens of text to hold at once; fewer take less memory [default: to suit the device]
    #[arg(long, value_name = "TOKENS")]
    pub batch: Option<usize>,
    /// What the models are given.
    #[command(flatten)]
    pub material: Material,
    /// Where to compute.
    #[command(flatten)]
    pub compute: DeviceOptions,
}

/// Refuses report files that could not be written, before any work is done for them.
pub fn check_outputs(outputs: &[PathBuf]) -> Result<()> {
    outputs.iter().try_for_each(|path| Form::of(path).and_then(|_| check_place(path)))
}

fn check_place(path: &Path) -> Result<()> {
    let under_a_file = path.ancestors().skip(1).any(Path::is_file);
    ensure!(!path.is_dir() && !under_a_file, "cannot write {}: it is a folder, or inside a file", path.display());
    Ok(())
}

/// Compares a candidate with its source, and writes the report to each output in the form that its extension names.
pub fn evaluate(
    source: Named,
    candidate: Named,
    options: &Options,
    outputs: &[PathBuf],
    events: Events,
) -> Result<Report> {
    let folder = &source.model.inventory.checkpoint.folder;
    check_outputs(outputs)?;
    candidate.model.check_vocabulary(folder, source.model.vocabulary())?;
    let (device, tokenizer) = (&options.compute.open(Precision::Exact, events)?, Tokenizer::open(folder)?);
    let exam = Exam::set(source.model, &tokenizer, options, events)?;
    require_memory(source.model, device, &exam, 2)?;
    let measure = |device: &Device| compare([source, candidate], &exam, &tokenizer, options, device, events);
    publish(shrinking(device, events, measure)?, outputs)
}

fn require_memory(model: &Model, device: &Device, exam: &Exam, models: u64) -> Result<()> {
    memory::require(footprint::scoring(model, device, exam.length.max(exam.long.len()), models), "scoring this model")
}

fn compare(
    [source, candidate]: [Named; 2],
    exam: &Exam,
    tokenizer: &Tokenizer,
    options: &Options,
    device: &Device,
    events: Events,
) -> Result<Report> {
    let models = [source.model, candidate.model];
    let waves = exam.tokens.chunks(wave_tokens(source.model, device, exam.length, options.batch));
    events.start("Scoring", waves.len() * (source.model.stages() + candidate.model.stages() + 1));
    let positions = waves.map(|wave| compare_wave(models, device, wave, exam.length, events));
    let positions = positions.collect::<Result<Vec<_>>>()?.concat();

    let (before, expected) = Profile::take(source, device, exam, "Examining the source", events)?;
    let (after, found) = Profile::take(candidate, device, exam, "Examining the candidate", events)?;
    let along = compare_finished(models, device, &[vec![expected], vec![found]])?;
    let damage = before.is_built_like(&after).then(|| damage::measure(models, device, exam, events)).transpose()?;
    let findings = Findings { exam, profiles: [&before, &after], positions, along, damage };
    findings.report(candidate.model, tokenizer, device, events)
}

/// Saves the source's side of a report, and returns the size of the file.
pub fn save_reference(source: Named, options: &Options, path: &Path, events: Events) -> Result<u64> {
    check_place(path)?;
    let (model, device) = (source.model, &options.compute.open(Precision::Exact, events)?);
    let exam = Exam::set(model, &Tokenizer::open(&model.inventory.checkpoint.folder)?, options, events)?;
    require_memory(model, device, &exam, 1)?;
    let (predictions, profile, along) = shrinking(device, events, |device| {
        let (mut predictions, mut along) = (Vec::new(), Vec::new());
        sampled::for_each_stream(model, device, &exam, options.batch, events, |run, stream| {
            sampled::record(run, stream, &mut predictions)
        })?;
        let (profile, stream) = Profile::take(source, device, &exam, "Examining the source", events)?;
        sampled::record(Run::new(model, device, &Resident::default()), &stream, &mut along)?;
        Ok((predictions, profile, along))
    })?;
    Reference { vocabulary: model.vocabulary(), exam, profile, predictions, along }.write(path)
}

/// Does what [`evaluate`] does, with a reference file in place of the source.
pub fn evaluate_with_reference(
    path: &Path,
    candidate: Named,
    options: &Options,
    outputs: &[PathBuf],
    events: Events,
) -> Result<Report> {
    ensure!(
        options.material == Material::default() && options.compute.seed.is_none(),
        "{} fixes the text, the probes and the seed; give those options when you save it",
        path.display()
    );
    check_outputs(outputs)?;
    let (reference, model) = (Reference::read(path)?, candidate.model);
    model.check_vocabulary(path, reference.vocabulary)?;
    let tokenizer = Tokenizer::open(&model.inventory.checkpoint.folder)?;
    let (device, exam) = (&options.compute.open(Precision::Exact, events)?, &reference.exam);
    require_memory(model, device, exam, 1)?;

    let mut report = shrinking(device, events, |device| {
        let mut positions = Vec::new();
        sampled::for_each_stream(model, device, exam, options.batch, events, |run, stream| {
            positions.extend(sampled::diverge(run, stream, &reference.predictions[positions.len()..])?);
            Ok(())
        })?;
        let (after, stream) = Profile::take(candidate, device, exam, "Examining the candidate", events)?;
        let along = sampled::diverge(Run::new(model, device, &Resident::default()), &stream, &reference.along)?;
        let findings = Findings { exam, profiles: [&reference.profile, &after], positions, along, damage: None };
        findings.report(model, &tokenizer, device, events)
    })?;
    report.setup.from_reference = true;
    publish(report, outputs)
}

/// All that was measured, with the source's profile first.
struct Findings<'a> {
    exam: &'a Exam,
    profiles: [&'a Profile; 2],
    /// At each position of the windows.
    positions: Vec<Divergence>,
    /// At each position of the long sequence.
    along: Vec<Divergence>,
    damage: Option<Vec<f64>>,
}

impl Findings<'_> {
    fn report(self, candidate: &Model, tokenizer: &Tokenizer, device: &Device, events: Events) -> Result<Report> {
        let (Self { exam, profiles, positions, along, damage }, [before, after]) = (&self, self.profiles);
        let is_alike = before.is_built_like(after);
        if !is_alike {
            events.note("The two models are built differently, so their layers and states are not compared");
        }
        let report = Report {
            format_version: Report::VERSION,
            producer: PRODUCER.into(),
            overall: figures::overall(exam, positions),
            source: before.identity.clone(),
            candidate: after.identity.clone(),
            setup: Setup {
                device: device.describe(),
                from_reference: false,
                length: exam.length,
                text_hash: exam::hash(&exam.tokens),
                probes_hash: exam::hash(&exam.probes.sequences.concat()),
            },
            suspects: Vec::new(),
            domains: figures::slices(exam, positions, &exam.domains),
            texts: figures::slices(exam, positions, &exam.texts),
            worst: figures::worst(exam, positions, tokenizer)?,
            context: context::compare(&exam.long, along, is_alike.then_some([&before.states, &after.states])),
            layers: if is_alike { layers::compare(*profiles, candidate, damage.as_deref(), events) } else { vec![] },
            probes: exam.probes.compare([&before.outcomes, &after.outcomes], tokenizer)?,
            windows: figures::windows(exam, positions),
        };
        events.report_timings(device);
        Ok(Report { suspects: suspects(&report, None), ..report })
    }
}

fn publish(report: Report, outputs: &[PathBuf]) -> Result<Report> {
    // JSON writes NaN and infinity as null, which no reader would take back.
    serde_path_to_error::deserialize::<_, Report>(serde_json::to_value(&report)?)
        .with_context(|| format!("a figure overflowed; check the weights of {}", report.candidate.name))?;
    for path in outputs {
        write_atomically(path, &[Form::of(path)?.render(&report)?.as_bytes()])?;
    }
    Ok(report)
}
