//! Kimi's `tiktoken.model`, restated as a byte-level BPE so that one engine serves both vocabulary files.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use rayon::prelude::*;
use serde::Serialize;
use serde_json::{Value, json};

use crate::{TokenKind, Vocabulary};

/// The name of the ranks file.
pub const FILE: &str = "tiktoken.model";

/// The pattern that Kimi's tokenizer class splits text with. The ranks file does not carry it.
pub const SPLIT_PATTERN: &str = concat!(
    r"[\p{Han}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);

/// How many ids for special tokens follow the ranks.
const SPECIAL_IDS: u32 = 256;

/// Finding a token's merge takes time in the square of its length.
const MAX_TOKEN_BYTES: usize = 1024;

/// A `tokenizer.json` in the engine's own format, which loads without a conversion pass.
#[derive(Serialize)]
struct TokenizerFile<'a> {
    version: &'a str,
    added_tokens: Vec<Value>,
    pre_tokenizer: Value,
    model: Bpe<'a>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "BPE")]
struct Bpe<'a> {
    byte_level: bool,
    /// tiktoken looks a whole word up before it tries merging.
    ignore_merges: bool,
    vocab: HashMap<&'a str, usize>,
    merges: Vec<[&'a str; 2]>,
}

/// The spelling of each rank, and the two ranks of each merge.
fn spellings_and_merges(ranks_file: &str) -> Result<(Vec<String>, Vec<[usize; 2]>)> {
    let tokens = parse_ranks(ranks_file)?;
    if let Some(rank) = tokens.iter().position(|token| token.len() > MAX_TOKEN_BYTES) {
        bail!("the token of rank {rank} is over the limit of {MAX_TOKEN_BYTES} bytes");
    }
    let ranks: HashMap<&[u8], usize> = tokens.iter().map(Vec::as_slice).zip(0..).collect();
    ensure!(ranks.len() == tokens.len(), "a token is listed twice");
    if let Some(byte) = (0..=u8::MAX).find(|byte| !ranks.contains_key(&[*byte][..])) {
        bail!("the byte {byte:#04x} has no rank");
    }
    let spellings = tokens.par_iter().map(|token| token.iter().copied().map(printable).collect()).collect();
    Ok((spellings, tokens.par_iter().filter_map(|token| final_merge(token, &ranks)).collect()))
}

/// The parts of the tokenizer that [`load`] builds.
pub fn vocabulary(ranks_file: &str, special_names: &BTreeMap<u32, &str>) -> Result<Vocabulary> {
    let (spellings, merges) = spellings_and_merges(ranks_file)?;
    let merges = merges.into_iter().map(|[left, right]| format!("{} {}", spellings[left], spellings[right])).collect();
    let special = special_tokens(spellings.len().try_into()?, special_names)?;
    let special = special.iter().filter_map(|token| Some((token["content"].as_str()?.into(), TokenKind::Special)));
    let tokens = spellings.into_iter().map(|token| (token, TokenKind::Learned)).chain(special);
    Ok(Vocabulary::of_ranks(tokens.enumerate().collect(), merges, SPLIT_PATTERN))
}

/// Builds the engine from the contents of a ranks file and the names of the special ids.
pub fn load(ranks_file: &str, special_names: &BTreeMap<u32, &str>) -> Result<tokenizers::Tokenizer> {
    let (spellings, merges) = spellings_and_merges(ranks_file)?;
    let file = TokenizerFile {
        version: "2.0",
        added_tokens: special_tokens(spellings.len().try_into()?, special_names)?,
        pre_tokenizer: json!({
            "type": "Split", "behavior": "Isolated", "invert": false,
            // The dialect that tiktoken itself compiles the pattern in.
            "pattern": {"Regex": {"pattern": SPLIT_PATTERN, "syntax": "fancy_regex"}},
        }),
        model: Bpe {
            byte_level: true,
            ignore_merges: true,
            vocab: spellings.iter().map(String::as_str).zip(0..).collect(),
            merges: merges.into_iter().map(|pair| pair.map(|rank| spellings[rank].as_str())).collect(),
        },
    };
    tokenizers::from_json(&serde_json::to_string(&file)?).map_err(|error| anyhow!(error))
}

/// The bytes of each token, in order of rank.
fn parse_ranks(ranks_file: &str) -> Result<Vec<Vec<u8>>> {
    let parse_line = |line: &str| {
        let (token, rank) = line.trim().split_once(' ')?;
        Some((rank.parse::<usize>().ok()?, BASE64_STANDARD.decode(token).ok()?))
    };
    let lines = ranks_file.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty());
    let mut entries = lines
        .map(|(line, number)| parse_line(line).with_context(|| format!("line {number} is not `BASE64 RANK`")))
        .collect::<Result<Vec<_>>>()?;
    entries.sort_by_key(|(rank, _)| *rank);
    if let Some(expected) = (0..entries.len()).find(|&index| entries[index].0 != index) {
        bail!("ranks must count up from 0, but {} stands where {expected} should", entries[expected].0);
    }
    Ok(entries.into_iter().map(|(_, token)| token).collect())
}

/// The ranks of the two tokens that tiktoken joins to make `token`, if merging can reach it.
///
/// Merges inside a token happen in the same order whatever surrounds it, so this is the only pair that ever makes it.
fn final_merge(token: &[u8], ranks: &HashMap<&[u8], usize>) -> Option<[usize; 2]> {
    let rank_of = |start: usize, end: usize| ranks.get(&token[start..end]).copied();
    let mut edges: Vec<usize> = (0..=token.len()).collect();
    let mut pair_ranks: Vec<_> = edges.windows(3).map(|pair| rank_of(pair[0], pair[2])).collect();
    while pair_ranks.len() > 1 {
        let (_, best) = pair_ranks.iter().zip(0..).filter_map(|(rank, pair)| Some(((*rank)?, pair))).min()?;
        edges.remove(best + 1);
        pair_ranks.remove(best);
        for pair in best.saturating_sub(1)..pair_ranks.len().min(best + 1) {
            pair_ranks[pair] = rank_of(edges[pair], edges[pair + 2]);
        }
    }
    let [start, middle, end] = edges[..] else { return None };
    Some([rank_of(start, middle)?, rank_of(middle, end)?])
}

/// The character that stands for `byte` in a byte-level vocabulary, as GPT-2 defined it.
fn printable(byte: u8) -> char {
    let place_among_unprintable = match byte {
        0x00..=0x20 => byte,
        0x7f..=0xa0 => byte - 0x7f + 33,
        0xad => 67,
        _ => return byte.into(),
    };
    char::from_u32(0x100 + u32::from(place_among_unprintable)).expect("U+0100 to U+0143 are characters")
}

/// The engine numbers added tokens in order, so the unnamed ones must be listed too.
fn special_tokens(first_id: u32, names: &BTreeMap<u32, &str>) -> Result<Vec<Value>> {
    let ids = first_id..first_id + SPECIAL_IDS;
    if let Some((id, name)) = names.iter().find(|(id, _)| !ids.contains(id)) {
        bail!("tokenizer_config.json gives {name} the id {id}, but the ranks leave the ids {ids:?} for special tokens");
    }
    let entry = |id| {
        let content = names.get(&id).map_or_else(|| format!("<|reserved_token_{id}|>"), |name| name.to_string());
        json!({
            "id": id, "content": content, "special": true, "control": false,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    };
    Ok(ids.map(entry).collect())
}
