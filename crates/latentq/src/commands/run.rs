use std::fmt::Write as _;
use std::io::{IsTerminal, Write};
use std::ops::ControlFlow;
use std::path::PathBuf;

use anyhow::{Context, Result};
use latentq_pipeline::{DeviceOptions, Event, Events};
use latentq_runtime::{Completion, Prompt, Runtime, Settings};
use serde_json::{Value, json};

use super::Printout;
use super::figures::describe;
use super::loading::{Chunk, load, open_device};
use crate::console::Console;

/// Check a model, then generate from its packed weights
#[derive(clap::Args)]
#[command(
    group = clap::ArgGroup::new("input").required(true),
    after_help = "Examples:\n  latentq run granite-4bit --chat --prompt \"Why is the sky blue?\" --against MODEL\n  \
        latentq run granite-4bit --interactive"
)]
pub struct Arguments {
    /// A folder, a GGUF file of ours, or a Hub id
    model: String,
    /// The text to continue
    #[arg(long, value_name = "TEXT", group = "input", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// A JSONL file with {"prompt": TEXT} or {"messages": [...]} on each line, run as one batch
    #[arg(long, value_name = "FILE", group = "input")]
    prompts: Option<PathBuf>,
    /// Chat: each line of input is a turn, /reset starts again, and /exit or the end of input ends
    #[arg(short, long, group = "input", conflicts_with = "against")]
    interactive: bool,
    /// Put each prompt in the model's chat template, as the user's turn
    #[arg(long)]
    chat: bool,
    /// A system message; implies --chat
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// Also run this model, and show where the two part
    #[arg(long, value_name = "SOURCE")]
    against: Option<String>,
    /// Report latency, rates, memory, reuse of prefixes and expert load
    #[arg(long)]
    stats: bool,
    #[command(flatten)]
    chunk: Chunk,
    #[command(flatten)]
    settings: Settings,
    #[command(flatten)]
    compute: DeviceOptions,
}

/// Prints text as it comes, without the control codes that would drive a terminal. A closed pipe stops the model.
fn show(piece: &str) -> ControlFlow<()> {
    let mut stdout = std::io::stdout();
    let written = stdout.write_all(harmless(piece).as_bytes()).and_then(|()| stdout.flush());
    if written.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
}

fn harmless(text: &str) -> String {
    let is_terminal = std::io::stdout().is_terminal();
    text.replace(|c: char| is_terminal && c.is_control() && !c.is_ascii_whitespace(), "\u{fffd}")
}

fn generate(
    runtime: &mut Runtime,
    prompts: &[Prompt],
    settings: &Settings,
    shows: bool,
    console: &Console,
) -> Result<Vec<Completion>> {
    let config = runtime.decoder.model().inventory.checkpoint.config.text_model();
    let longest = prompts.iter().map(|prompt| prompt.tokens.len()).max().unwrap_or(0);
    if let Some(limit) =
        config.value("max_position_embeddings").and_then(Value::as_u64).filter(|&limit| longest as u64 > limit)
    {
        console.say(&format!("A prompt has {longest} tokens, and the model was made for {limit}"));
    }
    if prompts.len() > 1 {
        console.hear(Event::Started { phase: "Generating", steps: prompts.len().saturating_mul(settings.max_tokens) });
    }
    runtime.stream(prompts, settings, &mut |_, piece| {
        console.hear(Event::Advanced(1));
        if shows { show(piece) } else { ControlFlow::Continue(()) }
    })
}

fn converse(
    runtime: &mut Runtime,
    opening: &[Value],
    settings: &Settings,
    shows: bool,
    console: &Console,
) -> Result<Vec<Completion>> {
    let (mut messages, mut replies, mut lines) = (opening.to_vec(), Vec::new(), std::io::stdin().lines());
    loop {
        if std::io::stdin().is_terminal() {
            eprint!("> ");
        }
        let line = lines.next().transpose().context("cannot read the input as UTF-8")?;
        match line.as_deref().map(|line| line.trim_start_matches('\u{feff}').trim()) {
            None | Some("/exit") => return Ok(replies),
            Some("") => {}
            Some("/reset") => messages = opening.to_vec(),
            Some(text) => {
                messages.push(json!({"role": "user", "content": text}));
                let prompt = Prompt::chat(&runtime.tokenizer, &messages, None)?;
                let reply = generate(runtime, &[prompt], settings, shows, console)?.remove(0);
                messages.push(json!({"role": "assistant", "content": reply.text}));
                replies.push(reply);
                if shows && show("\n").is_break() {
                    return Ok(replies);
                }
            }
        }
    }
}

/// Both continuations, and where they part.
fn contrast(runtime: &Runtime, ours: &Completion, source: &Completion) -> Result<String> {
    let verdict = match ours.parts_from(source) {
        None => format!("They agree on all {} tokens.", ours.tokens.len()),
        Some(at) => {
            let decode = |tokens: &[u32]| runtime.tokenizer.decode(tokens);
            let [own, other] = [ours, source].map(|side| decode(side.tokens.get(at..=at).unwrap_or_default()));
            let before = decode(&ours.tokens[at.saturating_sub(8)..at])?;
            format!("They part at token {}, after {before:?}: {:?} against the source's {:?}.", at + 1, own?, other?)
        }
    };
    Ok(format!("Model:\n{}\n\nSource:\n{}\n\n{verdict}", ours.text, source.text))
}

pub fn run(arguments: &Arguments, console: &Console, is_json: bool) -> Result<Printout> {
    arguments.compute.apply()?;
    let mut settings =
        Settings { remembers: arguments.interactive, counts_routes: arguments.stats, ..arguments.settings.clone() };
    settings.sampling.seed = arguments.compute.seed.unwrap_or(0);
    settings.check()?;
    let events = Events(&|event| console.hear(event));
    let device = open_device(&arguments.compute, events)?;
    let mut runtime = load(&arguments.model, &device, arguments.chunk, console)?;
    let system = Vec::from_iter(arguments.system.iter().map(|text| json!({"role": "system", "content": text})));
    let opening = (arguments.chat || arguments.interactive || !system.is_empty()).then_some(&system[..]);
    if opening.is_some() && !runtime.tokenizer.has_chat_template() {
        console.say("The model has no chat template, so turns are laid out as `role: content` lines");
    }
    let prompts = match (&arguments.prompt, &arguments.prompts) {
        (Some(text), _) => vec![Prompt::new(&runtime.tokenizer, text, opening)?],
        (_, Some(path)) => Prompt::read_lines(&runtime.tokenizer, path, opening)?,
        _ => Vec::new(),
    };
    let source =
        arguments.against.as_ref().map(|source| load(source, &device, arguments.chunk, console)).transpose()?;
    if let Some(source) = source.as_ref().map(|source| source.decoder.model()) {
        runtime.decoder.model().check_vocabulary(&source.inventory.checkpoint.folder, source.vocabulary())?;
    }
    let shows = !is_json && arguments.prompts.is_none() && source.is_none();
    let completions = match arguments.interactive {
        true => converse(&mut runtime, &system, &settings, shows, console)?,
        false => generate(&mut runtime, &prompts, &settings, shows, console)?,
    };
    let expected = source.map(|mut source| generate(&mut source, &prompts, &settings, false, console)).transpose()?;
    events.report_timings(&device);

    let (mut results, mut text) = (Vec::new(), String::new());
    for (index, completion) in completions.iter().enumerate() {
        let (mut result, mut body) = (serde_json::to_value(completion)?, completion.text.clone());
        if let Some(source) = expected.as_ref().map(|expected| &expected[index]) {
            (result["source"], result["parts_at"]) =
                (serde_json::to_value(source)?, completion.parts_from(source).into());
            body = contrast(&runtime, completion, source)?;
        }
        results.push(result);
        let heading = arguments.prompts.as_ref().map(|_| format!("--- Prompt {} ---\n", index + 1));
        write!(text, "{}{}\n\n", heading.unwrap_or_default(), harmless(&body))?;
    }
    let mut result = if arguments.prompt.is_some() { results.remove(0) } else { json!({"completions": results}) };
    text = if shows { "\n\n".into() } else { text };
    if arguments.stats {
        let stats = runtime.take_stats();
        (text, result["stats"]) = (text + &describe(&stats), serde_json::to_value(stats)?);
    }
    Printout::new(&result, text)
}
