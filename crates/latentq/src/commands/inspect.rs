use std::fmt::Write;

use anyhow::Result;
use indexmap::IndexMap;
use indicatif::HumanCount;
use latentq_pipeline::{Bytes, MemoryOption, Subject, inspect};

use super::{Printout, ranges, table};
use crate::console::Console;

/// Show a checkpoint's family, layers and sizes, from its headers alone
#[derive(clap::Args)]
#[command(after_help = "Example: latentq inspect ibm-granite/granite-3.1-1b-a400m-instruct")]
pub struct Arguments {
    /// A folder or a Hub id
    model: String,
    #[command(flatten)]
    host: MemoryOption,
}

pub fn run(arguments: &Arguments, _: &Console) -> Result<Printout> {
    arguments.host.apply();
    let outline = latentq_hub::outline(&arguments.model)?;
    let found = inspect(&Subject::open(outline.path())?);
    let mut text = format!("Family      {}\n", found.family);
    writeln!(
        text,
        "Size        {} ({} bytes; {} in {} tensors)",
        Bytes(found.bytes),
        found.bytes,
        found.tensor_bytes,
        found.tensors
    )?;
    let active = found.active_parameters.map(|active| format!(", {} for each token", HumanCount(active as u64)));
    writeln!(text, "Parameters  {}{}", HumanCount(found.parameters), active.unwrap_or_default())?;
    if let (Some(cache), Some(state)) = (found.cache_bytes_per_token, found.state_bytes_per_sequence) {
        writeln!(
            text,
            "Cache       {} a token, and {} of recurrent state a sequence",
            Bytes(cache as u64),
            Bytes(state as u64)
        )?;
        let mut kinds = IndexMap::<_, Vec<_>>::new();
        found
            .layers
            .iter()
            .enumerate()
            .for_each(|(layer, blocks)| kinds.entry(blocks.join(" + ")).or_default().push(layer));
        writeln!(
            text,
            "\n{}",
            table(&["Blocks", "Layers"], kinds.into_iter().map(|(blocks, layers)| vec![blocks, ranges(&layers)]))
        )?;
    }
    let rows = found.roles.iter().map(|share| {
        let percent = format!("{:.1}%", 100.0 * share.bytes as f64 / found.tensor_bytes.max(1) as f64);
        vec![
            share.role.to_string(),
            share.format.clone(),
            HumanCount(share.parameters).to_string(),
            Bytes(share.bytes).to_string(),
            percent,
        ]
    });
    write!(text, "\n{}", table(&["Role", "Format", ">Parameters", ">Size", ">Share"], rows))?;
    Printout::new(&found, text)
}
