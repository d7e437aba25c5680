//! Recipes as far as their plan, reports and policies as far as the verdict and its renderings, and Hub ids.

#![no_main]

use std::path::Path;

use anyhow::Result;
use latentq_fuzz::{parts, repository, write};
use latentq_pipeline::{Events, Method, Recipe, quantize};
use latentq_report::{Form, Policy, Report, gate};

fn plan(recipe: &str) -> Result<()> {
    let mut recipe = Recipe { dry_run: true, sensitivity: None, ..Recipe::read(&write("recipe.toml", recipe))? };
    (recipe.data.method, recipe.compute) = (Some(Method::Nearest), Default::default());
    quantize(&repository("tests/fixtures/families/granitemoe"), Path::new("out"), &recipe, Events::SILENT).map(drop)
}

fn judge(policy: &str, report: &str) -> Result<()> {
    let (policy, report) = (Policy::read(&write("policy.toml", policy))?, Report::read(&write("report.json", report))?);
    [Form::Markdown, Form::Html].into_iter().try_for_each(|form| form.render(&report).map(drop))?;
    let baseline = Report::read(&repository("tests/report/baseline.json"))?;
    for baseline in [None, Some(&report), Some(&baseline)] {
        let verdict = gate(&report, baseline, &policy)?;
        drop((verdict.markdown(), verdict.junit()?));
    }
    Ok(())
}

libfuzzer_sys::fuzz_target!(
    init: {
        // SAFETY: no other thread has started. With this, a Hub id is looked up in an empty cache and nowhere else.
        unsafe {
            std::env::set_var("HF_HUB_OFFLINE", "1");
            std::env::set_var("HF_HOME", write("hub/token", "").parent().unwrap());
        }
    },
    |input: &[u8]| {
        let _ = match (parts(input), parts(input)) {
            (Some([recipe]), _) if recipe.contains('=') => plan(recipe),
            (Some([model]), _) if !model.starts_with(['/', '.']) => latentq_hub::resolve(model, &|_| ()).map(drop),
            (_, Some([policy, report])) => judge(policy, report),
            _ => Ok(()),
        };
    }
);
