//! The model card: the source's own, with a section on what was done to the weights and what that cost.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use latentq_checkpoint::manifest::Manifest;
use latentq_report::significant;
use regex::bytes::Regex;

use crate::host::files::write_atomically;
use crate::{Bytes, Score};

const NAME: &str = "README.md";
const MARKERS: [&str; 2] = ["<!-- latentq -->", "<!-- /latentq -->"];

fn table(manifest: &Manifest) -> String {
    let mut totals = BTreeMap::<_, (usize, u64)>::new();
    for choice in &manifest.plan {
        let (units, bytes) = totals.entry((&choice.role, &choice.format)).or_default();
        (*units, *bytes) = (*units + 1, *bytes + choice.bytes);
    }
    let row = |((role, format), (units, bytes))| format!("| {role} | {format} | {units} | {} |\n", Bytes(bytes));
    format!(
        "| Role | Format | Units | Size |\n|---|---|---:|---:|\n{}",
        totals.into_iter().map(row).collect::<String>()
    )
}

/// What a card says of a model that was just quantized.
pub fn of_quantization(manifest: &Manifest, score: Option<Score>) -> String {
    let method = manifest.calibration.as_ref().map_or_else(
        || "Weights were rounded to nearest with a scale search, and no calibration.".into(),
        |text| {
            format!("Weights were rounded with error feedback, on {} windows of {} tokens.", text.windows, text.length)
        },
    );
    let quality = score.map_or_else(
        || "Quality was not measured; `latentq eval` measures it.".into(),
        |score| {
            format!(
                "On {} tokens that calibration did not see, the mean KL from the source is {} nats, the likeliest token \
                 agrees at {:.1}% of positions, and perplexity goes from {:.3} to {:.3}.",
                score.tokens,
                significant(score.kl),
                100.0 * score.top1,
                score.source_perplexity,
                score.perplexity
            )
        },
    );
    format!("{method} {quality}\n\n{}", table(manifest))
}

/// Puts `section` after a card's metadata, in place of any earlier one. The rest stays byte for byte.
fn with_section(card: &[u8], section: &str) -> Vec<u8> {
    let [start, end] = MARKERS;
    let pattern = format!(r"(?s-u)\A((?:\xEF\xBB\xBF)?(?:\s*---\r?\n.*?\n---[ \t]*\r?\n)?)(?:\n{start}.*?{end}\n\n)?");
    let found = Regex::new(&pattern).expect("the pattern is valid").captures(card).expect("it matches nothing too");
    [&found[1], format!("\n{start}\n{section}\n{end}\n\n").as_bytes(), &card[found[0].len()..]].concat()
}

/// Adds `body` to the card in `folder`, or starts one with it. The card gets no hash, since owners edit theirs.
pub fn write(folder: &Path, manifest: &mut Manifest, body: Option<&str>) -> Result<()> {
    let copied = manifest.hashes.files.keys().find(|name| name.eq_ignore_ascii_case(NAME)).cloned();
    let path = folder.join(copied.as_deref().unwrap_or(NAME));
    let source = copied.and_then(|name| manifest.hashes.files.remove(&name)).map(|_| fs::read(&path)).transpose();
    let source = source.with_context(|| format!("cannot read {}", path.display()))?.unwrap_or_default();
    let Some(body) = body else { return Ok(()) };
    let section = format!(
        "## Written by {}\n\n{body}\nThe source's licence applies, and the rest of this card is the source's. \
         `latentq validate` checks these files against `{}`.",
        manifest.producer,
        Manifest::NAME
    );
    write_atomically(&path, &[&with_section(&source, &section)])
}

#[cfg(test)]
mod tests {
    use super::with_section;

    #[test]
    fn the_sources_card_is_kept_and_a_section_is_replaced() {
        for (metadata, text) in [
            ("", ""),
            ("", "# A\n---\n"),
            ("---\nlicense: mit\n---\n", "# A\n"),
            ("\u{feff}---\r\na: b\r\n---\r\n", "\r\nÄ"),
        ] {
            let card = with_section(&with_section(format!("{metadata}{text}").as_bytes(), "old"), "new");
            assert_eq!(
                String::from_utf8(card).unwrap(),
                format!("{metadata}\n<!-- latentq -->\nnew\n<!-- /latentq -->\n\n{text}")
            );
        }
    }
}
