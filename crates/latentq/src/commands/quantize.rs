mod division;

use std::fmt::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};
use indexmap::IndexMap;
use latentq_model::Model;
use latentq_pipeline::regression::{self, Named};
use latentq_pipeline::{Bytes, DeviceOptions, Events, Outcome, Recipe, Step, Subject, check_request, quantize_step};

use self::division::Division;
use super::{Printout, engine_lines, kl, ranges, table};
use crate::console::Console;

/// Calibrate, measure sensitivity, plan, round, write, validate and score
#[derive(clap::Args)]
#[command(
    after_help = "Example: latentq quantize ibm-granite/granite-3.1-1b-a400m-instruct -o granite-4bit --size 900MB"
)]
pub struct Arguments {
    /// A folder or a Hub id
    model: String,
    /// The folder to create or, for llama.cpp, the GGUF file
    #[arg(short, long, value_name = "OUT")]
    output: Option<PathBuf>,
    /// A TOML file of options and overrides, or careful, compact, mxfp4 or w4a4; options given here win
    #[arg(long, value_name = "FILE")]
    recipe: Option<PathBuf>,
    /// Also write the report of `eval`, as .json, .md or .html; repeatable
    #[arg(long, value_name = "FILE", conflicts_with = "dry_run")]
    report: Vec<PathBuf>,
    #[command(flatten)]
    options: Recipe,
    #[command(flatten)]
    division: Division,
}

pub fn run(arguments: &Arguments, console: &Console) -> Result<Printout> {
    let (division, step) = (&arguments.division, arguments.division.step()?);
    let mut recipe = match &arguments.recipe {
        Some(path) => arguments.options.over(&Recipe::read(path)?)?,
        None => arguments.options.clone(),
    };
    let target = arguments
        .output
        .clone()
        .or(recipe.dry_run.then(PathBuf::new))
        .context("name the output with -o DIR or -o FILE.gguf")?;
    division.place(&mut recipe);
    recipe.compute.apply()?;
    regression::check_outputs(&arguments.report)?;
    let events = Events(&|event| console.hear(event));
    // A download may take hours, so the headers go first. Whatever stops them, the download will say.
    let preview = latentq_hub::preview(&arguments.model).ok().flatten();
    if let Some(headers) = &preview {
        let refused = || format!("the weights of {} were not downloaded", arguments.model);
        check_request(headers.path(), &target, &recipe).with_context(refused)?;
    }
    let source = match &preview {
        Some(headers) if recipe.reads_only_headers() => headers.path().into(),
        _ => console.locate(&arguments.model)?,
    };
    if division.submits() {
        return check_request(&source, &target, &recipe).and_then(|()| division.submit(&recipe));
    }
    if !recipe.dry_run {
        division.run_tasks(console)?;
    }
    let outcome = quantize_step(&source, &target, &recipe, step, events)?;
    if let Step::Solve { task, tasks } = step {
        return Printout::new(&outcome, format!("Task {task} of {tasks} is done"));
    }
    if outcome.written && !arguments.report.is_empty() {
        let report = || {
            let (models, name) = ([Model::open(&source)?, Model::open(&target)?], target.display().to_string());
            let (source, candidate) =
                (Named { name: &arguments.model, model: &models[0] }, Named { name: &name, model: &models[1] });
            let mut options = regression::Options {
                compute: DeviceOptions { precision: None, ..recipe.compute.clone() },
                ..Default::default()
            };
            options.material.text.clone_from(&recipe.text);
            regression::evaluate(source, candidate, &options, &arguments.report, events)
        };
        report().with_context(|| format!("{} is complete, but its report is not", target.display()))?;
    }
    let heading = if outcome.written {
        format!("Wrote and validated {}", target.display())
    } else if step == Step::Plan && !recipe.dry_run {
        "Planned: run `--step solve` for each task, then `--step assemble`".into()
    } else {
        "Dry run: nothing was written".into()
    };
    let plan = if outcome.written { plan_by_role(&outcome) } else { plan_by_unit(&outcome) };
    let mut text = format!("{plan}\n\n{heading}\n{}", summary(&outcome, &recipe)?);
    if outcome.written {
        let verdicts = Subject::open(&target)?.verdicts(&target, recipe.tensor_parallel.unwrap_or(1))?;
        text = format!("{text}\n{}", engine_lines(&verdicts));
    }
    Ok(Printout { passed: !outcome.missed_max_kl, ..Printout::new(&outcome, text)? })
}

fn plan_by_unit(outcome: &Outcome) -> String {
    let rows = outcome.plan.iter().map(|choice| {
        let predicted = choice.predicted_kl.map(kl).unwrap_or_default();
        vec![
            choice.unit.clone(),
            choice.format.clone(),
            Bytes(choice.bytes).to_string(),
            predicted,
            choice.reason.clone(),
        ]
    });
    table(&["Unit", "Format", ">Size", ">KL", "Reason"], rows)
}

fn plan_by_role(outcome: &Outcome) -> String {
    let mut groups = IndexMap::<_, (Vec<usize>, u64)>::new();
    for choice in &outcome.plan {
        let (layers, bytes) = groups.entry((choice.copied, &choice.role, &choice.format, &choice.reason)).or_default();
        layers.extend(choice.layer);
        *bytes += choice.bytes;
    }
    groups.sort_by_key(|(copied, role, ..), _| (*copied, *role));
    let rows = groups.into_iter().map(|((_, role, format, reason), (layers, bytes))| {
        vec![role.clone(), ranges(&layers), format.clone(), Bytes(bytes).to_string(), reason.clone()]
    });
    table(&["Role", "Layers", "Format", ">Size", "Reason"], rows)
}

fn summary(outcome: &Outcome, recipe: &Recipe) -> Result<String> {
    let (size, source, percent) =
        (Bytes(outcome.bytes), Bytes(outcome.source_bytes), 100.0 * outcome.bytes as f64 / outcome.source_bytes as f64);
    let mut text = format!(
        "Size            {size} ({} bytes), {percent:.0}% of {source}, {:.2} bits a parameter\n",
        outcome.bytes, outcome.bits
    );
    match (outcome.score, outcome.predicted_kl.map(kl)) {
        (Some(score), predicted) => {
            let predicted =
                predicted.map(|predicted| format!(" (predicted {predicted}, on calibration text)")).unwrap_or_default();
            writeln!(text, "KL              {} on {} held-out tokens{predicted}", kl(score.kl), score.tokens)?;
            writeln!(text, "Top-1           {:.1}% agreement", 100.0 * score.top1)?;
            writeln!(text, "Perplexity      {:.3}, from {:.3}", score.perplexity, score.source_perplexity)?;
            let (unreached, failed) = (outcome.unreached_experts, outcome.failed_factorizations);
            writeln!(text, "Fallbacks       {unreached} experts never reached, {failed} failed factorizations")?;
        }
        (None, Some(predicted)) => writeln!(text, "KL              {predicted} predicted, not measured")?,
        (None, None) => {
            writeln!(text, "KL              not measured; `latentq eval` compares an output with its source")?
        }
    }
    let mut ranked: Vec<_> =
        outcome.sensitivity.iter().filter_map(|unit| Some((unit, unit.formats.first()?))).collect();
    ranked.sort_by(|(_, a), (_, b)| b.kl.total_cmp(&a.kl));
    for (rank, (unit, cost)) in ranked.into_iter().take(3).enumerate() {
        writeln!(
            text,
            "{:16}{} (KL {} in {})",
            if rank == 0 { "Most sensitive" } else { "" },
            unit.unit,
            kl(cost.kl),
            cost.format
        )?;
    }
    if outcome.carried_tensors > 0 {
        writeln!(text, "Carried         {} tensors that the text model does not use", outcome.carried_tensors)?;
    }
    if outcome.plan.iter().all(|choice| choice.copied) {
        writeln!(
            text,
            "Note            the source is already quantized and nothing changed; --size or --bits lowers the rest"
        )?;
    }
    outcome.warnings.iter().try_for_each(|warning| writeln!(text, "Warning         {warning}"))?;
    if let Some(limit) = recipe.max_kl.filter(|_| outcome.missed_max_kl) {
        writeln!(text, "Failed          the KL is above --max-kl {limit}")?;
    }
    Ok(text)
}
