//! `run` and `bench`.

use std::io::Write;
use std::process::Stdio;

use serde_json::{Value, json};

use crate::support::{QUICK, Scratch, number};

const EXACT: &str = "--precision exact --device cpu --ignore-end";
const OPENING: &str =
    "The lock keeper opened the upper gates at dawn, and the water rose under the first barge of the day. ";

fn packed(name: &str) -> Scratch {
    let scratch = Scratch::with(name);
    scratch.json("quantize model -o packed --uniform --format int4 --method nearest");
    scratch
}

fn ids(tokens: &Value) -> Vec<i64> {
    serde_json::from_value(tokens.clone()).unwrap()
}

/// The result for one prompt, which may have spaces.
fn continued(scratch: &Scratch, prompt: &str, options: &str) -> Value {
    let output =
        scratch.command(&format!("run packed --json {EXACT} {options}")).args(["--prompt", prompt]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

#[test]
fn greedy_tokens_are_the_likeliest_of_one_whole_pass() {
    let scratch = packed("k3-nano");
    let prompt = latentq::Tokenizer::open(&scratch.path("packed")).unwrap().encode(OPENING).unwrap();
    let found = continued(&scratch, OPENING, "--max-tokens 12 --chunk 5");
    let tokens = [Vec::from_iter(prompt.iter().map(|&id| i64::from(id))), ids(&found["tokens"])].concat();
    let logits = scratch.logits("packed", &tokens, "--device cpu");
    let likeliest = |row: &[f32]| (0..row.len()).max_by(|&a, &b| row[a].total_cmp(&row[b])).unwrap() as i64;
    let expected: Vec<_> =
        logits.floats().chunks(logits.shape[1]).skip(prompt.len() - 1).take(12).map(likeliest).collect();
    assert_eq!((ids(&found["tokens"]), &found["finish"]), (expected, &json!("length")));

    let streamed =
        scratch.command(&format!("run packed {EXACT} --max-tokens 12")).args(["--prompt", OPENING]).output().unwrap();
    assert_eq!(String::from_utf8(streamed.stdout).unwrap(), format!("{}\n", found["text"].as_str().unwrap()));
}

#[test]
fn a_batch_reuses_prefixes_and_gives_what_each_prompt_does_alone() {
    for name in ["k3-nano", "qwen3-moe"] {
        let scratch = packed(name);
        let prompts = ["Then", "Later a boat", "Then", "x"]
            .map(|ending| if ending == "x" { ending.into() } else { format!("{OPENING}{ending}") });
        let lines: Vec<_> = prompts.iter().map(|prompt| json!({"prompt": prompt}).to_string()).collect();
        scratch.write("prompts.jsonl", format!("\u{feff}{}\r\n\r\n", lines.join("\r\n\r\n")));
        for batch in [2, 64] {
            let all = scratch
                .json(&format!("run packed --prompts prompts.jsonl --max-tokens 6 --batch {batch} --stats {EXACT}"));
            for (found, prompt) in all["completions"].as_array().unwrap().iter().zip(&prompts) {
                assert_eq!(found["tokens"], continued(&scratch, prompt, "--max-tokens 6")["tokens"]);
            }
            assert!(number(&all["stats"]["prefix_hit_rate"]) > 0.5, "{name}: {}", all["stats"]);
            assert_eq!(all["stats"]["decode"].as_array().unwrap().last().unwrap()["batch"], batch.min(4));
        }
    }
}

#[test]
fn sampling_follows_its_seed() {
    let scratch = packed("k3-nano");
    let sampled = |options: &str| continued(&scratch, "def", &format!("--max-tokens 16 {options}"))["tokens"].clone();
    assert_eq!(sampled("--temperature 2 --seed 1"), sampled("--temperature 2 --seed 1 --threads 1"));
    assert_ne!(sampled("--temperature 2 --seed 1"), sampled("--temperature 2 --seed 2"));
    assert_eq!(sampled("--temperature 2 --top-k 1"), sampled(""));
}

#[test]
fn generation_ends_at_stop_texts_stop_tokens_and_the_models_end() {
    let scratch = packed("k3-nano");
    let options = "--max-tokens 20 --temperature 2";
    let whole = continued(&scratch, "def", options);
    let (text, tokens) = (whole["text"].as_str().unwrap(), ids(&whole["tokens"]));
    let first_of = |token: i64| tokens.iter().position(|&other| other == token).unwrap();

    let stop: String = text.chars().skip(text.chars().count() / 2).take(9).collect();
    let ran = scratch
        .command(&format!("run packed --prompt def {EXACT} {options}"))
        .args(["--stop", &stop])
        .output()
        .unwrap();
    assert_eq!(String::from_utf8(ran.stdout).unwrap(), format!("{}\n", &text[..text.find(&stop).unwrap()]));

    let stopped = continued(&scratch, "def", &format!("{options} --stop-token {}", tokens[7]));
    assert_eq!((&ids(&stopped["tokens"])[..], &stopped["finish"]), (&tokens[..=first_of(tokens[7])], &json!("stop")));

    std::fs::remove_file(scratch.path("packed/latentq.json")).unwrap();
    scratch.write("packed/generation_config.json", json!({"eos_token_id": [99_999, tokens[4]]}).to_string());
    let ended = scratch.json(&format!("run packed --prompt def --precision exact --device cpu {options}"));
    assert_eq!((&ids(&ended["tokens"])[..], &ended["finish"]), (&tokens[..=first_of(tokens[4])], &json!("end")));
}

#[test]
fn a_conversation_continues_from_its_earlier_turns() {
    for name in ["k3-nano", "llama"] {
        let scratch = packed(name);
        let mut command =
            scratch.command(&format!("run packed --interactive --system Brief. --max-tokens 4 --json {EXACT}"));
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        write!(child.stdin.take().unwrap(), "{OPENING}\r\n\nAnd then?\n/reset\n{OPENING}\n/exit\nnever read\n")
            .unwrap();
        let found: Value = serde_json::from_slice(&child.wait_with_output().unwrap().stdout).unwrap();
        let [first, second, again] = &found["completions"].as_array().unwrap()[..] else { panic!("{found}") };
        assert_eq!(first["tokens"], again["tokens"]);
        assert!(number(&second["reused_tokens"]) > 0.7 * number(&first["prompt_tokens"]), "{found}");

        let turns = [
            ("system", "Brief."),
            ("user", OPENING.trim()),
            ("assistant", first["text"].as_str().unwrap()),
            ("user", "And then?"),
        ];
        scratch.write(
            "chat.jsonl",
            json!({"messages": turns.map(|(role, content)| json!({"role": role, "content": content}))}).to_string(),
        );
        let fresh = scratch.json(&format!("run packed --prompts chat.jsonl --max-tokens 4 {EXACT}"));
        assert_eq!(second["tokens"], fresh["completions"][0]["tokens"]);
    }
}

#[test]
fn against_shows_where_two_models_part() {
    let scratch = packed("k3-nano");
    let found = continued(&scratch, "def", "--max-tokens 200 --temperature 1 --against model");
    let (ours, theirs, at) =
        (ids(&found["tokens"]), ids(&found["source"]["tokens"]), number(&found["parts_at"]) as usize);
    assert!(ours[..at] == theirs[..at] && ours[at] != theirs[at]);
    assert_eq!(
        theirs,
        ids(&scratch.json(&format!("run model --prompt def --max-tokens 200 --temperature 1 {EXACT}"))["tokens"])
    );
    assert!(
        scratch
            .run(&format!("run packed --prompt def --max-tokens 5 --against packed {EXACT}"))
            .stdout
            .contains("agree on all 5")
    );
}

#[test]
fn a_damaged_model_and_bad_requests_are_refused() {
    let scratch = packed("k3-nano");
    scratch.write("bad.jsonl", "{\"prompt\": \"a\"}\n\n{\"question\": \"b\"}\n");
    scratch.refuses("run packed --prompts bad.jsonl", &["bad.jsonl, line 3", "`prompt`"]);
    scratch.refuses("run packed --prompt=", &["empty"]);
    scratch.refuses("run packed --prompt a --temperature -1", &["--temperature"]);
    scratch.refuses("run packed --prompt a --batch 65", &["--batch", "64"]);
    scratch.refuses("bench packed --context 0", &["--context"]);

    let (name, tensor) =
        scratch.tensors("packed").into_iter().rfind(|(name, _)| name.ends_with("weight_packed")).unwrap();
    let mut file = scratch.read("packed/model.safetensors");
    let start = file.windows(tensor.bytes.len()).position(|bytes| bytes == tensor.bytes).unwrap();
    file[start + 5] ^= 1;
    scratch.write("packed/model.safetensors", file);
    scratch.refuses("run packed --prompt a", &["damaged", &name]);
    scratch.refuses("bench packed", &["damaged", &name]);
}

#[test]
fn only_attention_caches_grow_and_they_are_compressed() {
    let scratch = packed("k3-nano");
    let found = scratch.json("bench packed --batch 1,3 --context 64,700 --tokens 4 --device cpu");
    let (outline, runs) = (scratch.json("inspect packed"), found["runs"].as_array().unwrap());
    for (run, tokens) in runs.iter().zip([68, 704, 68]) {
        // `inspect` counts keys and values at 16 bits, and a CPU keeps 32.
        let growing = 2 * tokens * outline["cache_bytes_per_token"].as_u64().unwrap();
        assert_eq!(
            run["memory"],
            json!([{"tokens": tokens, "fixed_bytes": outline["state_bytes_per_sequence"], "growing_bytes": growing}])
        );
    }
    assert_eq!([&runs[2]["decode"][0]["batch"], &runs[2]["decode"][0]["step_seconds"]["count"]], [3, 4]);
    let per_token = scratch.read_json("model/config.json")["num_experts_per_token"].as_i64().unwrap();
    assert_eq!(ids(&runs[1]["experts"][0]["tokens"]).iter().sum::<i64>(), 704 * per_token);
}

#[test]
fn a_model_can_write_its_own_calibration_text() {
    let scratch = Scratch::with("k3-nano");
    let quantize = |folder: &str, options: &str| {
        scratch.json(&format!("quantize model -o {folder} --uniform {QUICK} --device cpu {options}"));
        scratch.read_json(&format!("{folder}/latentq.json"))["calibration"]["tokens_hash"].clone()
    };
    scratch.write("model/recipe.toml", "calibration = ['self']");
    let own = quantize("own", "--calibration self");
    assert_eq!(own, quantize("again", "--recipe model/recipe.toml --threads 1"));
    assert_ne!(own, quantize("usual", ""));
    scratch.refuses("quantize model -o mixed --calibration self --calibration model/recipe.toml", &["self", "mixed"]);
}
