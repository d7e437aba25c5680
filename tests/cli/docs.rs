//! The commands in the docs and in `--help`, run on a small model.

use std::fs;
use std::path::Path;

use crate::gguf::for_llama_cpp;
use crate::support::{QUICK, Scratch, fixture, root};

/// What stands in for the docs' models and texts.
const STAND_INS: [(&str, &str); 12] = [
    ("ibm-granite/granite-3.1-1b-a400m-instruct", "model"),
    ("moonshotai/Kimi-K3", "hybrid"),
    ("$MODEL", "model"),
    ("MODEL", "model"),
    ("my-model", "model"),
    ("SOURCE", "model"),
    ("UPLOAD", "granite-4bit"),
    ("kimi-k3 ", "hybrid "),
    ("--bits 5", "--bits 14"),
    ("accepted-candidate", "granite-4bit"),
    ("CALIBRATION.txt", "text.txt"),
    ("EVALUATION.txt", "text.txt"),
];

/// These need a GPU or a scheduler, so they are only parsed.
const ELSEWHERE: [&str; 2] = ["--slurm", "--devices"];

/// Lines of `sh` blocks that start with `latentq`.
fn commands_of(page: &Path) -> Vec<String> {
    let text = fs::read_to_string(page).unwrap().replace("\\\n", " ");
    let blocks = text.split("```sh\n").skip(1).map(|rest| rest.split("```").next().unwrap());
    blocks.flat_map(str::lines).filter(|line| line.starts_with("latentq ")).map(String::from).collect()
}

/// The files that the docs take for granted.
fn setting() -> Scratch {
    let scratch = for_llama_cpp("granitemoe");
    scratch.copy(&fixture("kimi-k3"), "hybrid");
    fs::copy(fixture("tokenizer.json"), scratch.path("hybrid/tokenizer.json")).unwrap();
    fs::copy(root().join("calibration/corpus/prose/history-of-canals.txt"), scratch.path("text.txt")).unwrap();
    fs::create_dir(scratch.path("quality")).unwrap();
    scratch.write("ids.json", "[1, 2, 3]");
    scratch.write("prompts.jsonl", r#"{"prompt": "Hello"}"#);
    scratch.write("policy.toml", "");
    scratch.write("header.toml", "");
    scratch.json("quantize model -o granite-4bit --uniform --format mxfp4 --method nearest");
    scratch.json("convert granite-4bit --to gguf -o granite-4bit.gguf");
    scratch.json(&format!("eval model granite-4bit -o report.json -o baseline.json {QUICK}"));
    scratch
}

/// A gate or a validation may fail on the stand-ins, but every command must run.
fn run(scratch: &Scratch, line: &str) {
    let ours = STAND_INS.iter().fold(line.to_owned(), |line, (theirs, ours)| line.replace(theirs, ours));
    let mut words: Vec<_> = shlex::split(&ours).unwrap().into_iter().skip(1).take_while(|word| word != ">").collect();
    if let Some(at) = words.iter().position(|word| word == "--size") {
        words[at + 1] =
            (scratch.json(&format!("inspect {}", words[1]))["bytes"].as_u64().unwrap() * 9 / 10).to_string();
    }
    if ELSEWHERE.iter().any(|option| line.contains(option)) {
        words.push("--help".into());
    } else if ["quantize", "convert"].contains(&words[0].as_str()) {
        words.push("--force".into());
    }
    let ran = scratch.command("").args(&words).stdin(std::process::Stdio::null()).output().unwrap();
    assert!(matches!(ran.status.code(), Some(0 | 1)), "`{line}`:\n{}", String::from_utf8_lossy(&ran.stderr));
}

#[test]
fn the_commands_in_the_docs_run() {
    let mut pages: Vec<_> = root().join("docs").read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    pages.retain(|page| page.is_file());
    pages.sort();
    let commands: Vec<_> = pages.iter().chain([&root().join("README.md")]).flat_map(|page| commands_of(page)).collect();
    assert!(commands.len() > 20, "only {commands:?} were found");
    let scratch = setting();
    commands.iter().for_each(|line| run(&scratch, line));
}

#[test]
fn every_command_has_an_example_that_runs() {
    let scratch = setting();
    let (help, script) = (scratch.run("--help").stdout, scratch.run("completions fish").stdout);
    let list = help.split("Commands:\n").nth(1).unwrap().split("\n\n").next().unwrap();
    let names = list.lines().filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
    for name in names.filter(|name| !["", "help"].contains(name)) {
        let own = scratch.command(&format!("{name} --help")).env("COLUMNS", "1000").output().unwrap().stdout;
        let (own, start) = (String::from_utf8(own).unwrap(), format!("latentq {name}"));
        let examples = own.split("\nExample").nth(1).unwrap_or_else(|| panic!("`{name}` has no example"));
        examples.lines().filter_map(|line| Some(&line[line.find(&start)?..])).for_each(|line| run(&scratch, line));
        assert!(examples.contains(&start) && script.contains(&format!("-a \"{name}\"")), "{name}");
    }
}

#[test]
fn the_doctor_names_the_device_that_others_take() {
    let scratch = Scratch::with("k3-nano");
    let output = scratch.command("doctor --json").env("HF_TOKEN", "hf_secret").output().unwrap();
    let found: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    assert!(found["findings"][0]["ok"] == true && !found.to_string().contains("hf_secret"));
    let ran = scratch.run("run model --prompt a --max-tokens 1");
    assert!(ran.stderr.contains(&format!("Device: {}", found["device"].as_str().unwrap())), "{}", ran.stderr);
}
