//! What `eval` reports.

use std::fs;

use latentq_calibration::EVALUATION;
use latentq_text::Tokenizer;
use serde_json::Value;

use crate::support::{Scratch, fixtures, number};

/// Enough of a report for a test.
pub const BRIEF: &str = "--windows 8 --length 128 --context 256 --no-probes";
const VOCABULARY: usize = 4096;

fn with_nearest() -> Scratch {
    let scratch = Scratch::with("k3-nano");
    scratch.json("quantize model -o nearest --uniform --method nearest");
    scratch
}

/// A copy of the model in which the BF16 tensors whose names end so have the opposite sign.
fn negate(scratch: &Scratch, folder: &str, ending: &str) {
    scratch.copy(&scratch.path("model"), folder);
    scratch.edit_tensors(folder, |tensors| {
        let chosen = tensors.iter_mut().filter(|(name, _)| name.ends_with(ending));
        chosen.flat_map(|(_, tensor)| tensor.bytes.chunks_mut(2)).for_each(|value| value[1] ^= 0x80);
    });
}

fn log_probabilities(scratch: &Scratch, folder: &str, tokens: &[u32]) -> Vec<Vec<f64>> {
    let logits = scratch.logits(folder, &tokens.iter().map(|&token| token.into()).collect::<Vec<_>>(), "").floats();
    let normalize = |row: &[f32]| {
        let log_total = row.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
        row.iter().map(|&logit| f64::from(logit) - log_total).collect()
    };
    logits.chunks(VOCABULARY).map(normalize).collect()
}

fn top(row: &[f64]) -> usize {
    (0..row.len()).max_by(|&a, &b| row[a].total_cmp(&row[b])).unwrap()
}

pub fn items(value: &Value) -> &[Value] {
    value.as_array().unwrap_or_else(|| panic!("{value} is not a list"))
}

#[track_caller]
fn assert_near(found: &Value, expected: f64, tolerance: f64) {
    assert!((number(found) / expected - 1.0).abs() < tolerance, "{found} should be {expected}");
}

#[test]
fn the_figures_are_those_of_the_logits() {
    let (scratch, text) = (with_nearest(), EVALUATION[0].text);
    scratch.write("bees.txt", text);
    let report = scratch.json("eval model nearest --text bees.txt --windows 2 --length 100 --context 200 --no-probes");

    let tokenizer = Tokenizer::open(&scratch.path("model")).unwrap();
    let tokens = tokenizer.encode(text).unwrap();
    let compare = |tokens: &[u32]| {
        let [source, candidate] = ["model", "nearest"].map(|folder| log_probabilities(&scratch, folder, tokens));
        let each = source.iter().zip(&candidate).enumerate().map(|(at, (p, q))| {
            let kl: f64 = p.iter().zip(q).map(|(p, q)| p.exp() * (p - q)).sum();
            [kl, f64::from(u8::from(top(p) == top(q))), tokens.get(at + 1).map_or(0.0, |&next| -q[next as usize])]
        });
        each.collect::<Vec<_>>()
    };
    let sum = |positions: &[[f64; 3]], column: usize| positions.iter().map(|at| at[column]).sum::<f64>();
    let positions = [compare(&tokens[..100]), compare(&tokens[100..200])].concat();
    let mut ranked: Vec<_> = (0..200).collect();
    ranked.sort_by(|&a, &b| positions[a][0].total_cmp(&positions[b][0]));
    let kl = |rank: usize| positions[ranked[rank]][0];
    // With two windows, the standard error is half their distance, and Student's t is 12.7062.
    let margin = 12.7062 * (sum(&positions[..100], 0) - sum(&positions[100..], 0)).abs() / 200.0;
    for figures in [&report, &report["texts"][0], &report["domains"][0]] {
        assert_near(&figures["kl"], sum(&positions, 0) / 200.0, 1e-3);
        assert_near(&figures["kl_interval"][1], sum(&positions, 0) / 200.0 + margin, 1e-2);
        assert_near(&figures["kl_median"], (kl(99) + kl(100)) / 2.0, 1e-2);
        assert_near(&figures["kl_p99"], 0.99 * kl(197) + 0.01 * kl(198), 1e-3);
        assert_near(&figures["kl_max"], kl(199), 1e-3);
        assert_near(&figures["top1"], sum(&positions, 1) / 200.0, 1e-9);
        assert_near(&figures["perplexity"], (sum(&positions, 2) / 198.0).exp(), 1e-4);
    }
    let (worst, at) = (&report["worst"][0], ranked[199]);
    assert_eq!([&worst["window"], &worst["position"]], [at / 100, at % 100]);
    assert!(tokenizer.decode(&tokens[..=at]).unwrap().ends_with(worst["context"].as_str().unwrap()));
    assert_near(&report["context"]["spans"][1]["kl"], sum(&compare(&tokens[..200])[128..], 0) / 72.0, 1e-3);
}

#[test]
fn one_changed_layer_takes_all_the_blame() {
    let scratch = Scratch::with("k3-nano");
    negate(&scratch, "changed", "layers.1.self_attn.o_proj.weight");
    let report = scratch.json(&format!("eval model changed {BRIEF}"));
    assert_eq!(items(&report["suspects"]).iter().map(|suspect| &suspect["name"]).collect::<Vec<_>>(), ["layer 1"]);
    for (part, layer) in items(&report["layers"]).iter().enumerate() {
        let error = items(&layer["units"]).iter().map(|unit| number(&unit["error"])).fold(0.0, f64::max);
        if layer["name"] == "layer 1" {
            assert_near(&layer["observed_kl"], number(&report["kl"]), 1e-4);
            // The opposite of a matrix is twice its size away, and the sketch is good to about a tenth.
            assert_near(&error.into(), 2.0, 0.25);
            assert!(number(&layer["routing"]["agreement"]) < 1.0);
            let total = |key: &str| items(&layer["routing"][key]).iter().map(number).sum::<f64>();
            assert_eq!([total("source_load"), total("candidate_load")], [8.0 * 128.0 * 4.0; 2]);
        } else {
            assert_eq!([number(&layer["observed_kl"]), error], [0.0; 2]);
        }
        assert_eq!(number(&layer["hidden_error"]) > 0.0, part >= 2, "{}", layer["name"]);
    }
    let drifts = items(&report["context"]["states"]).iter().map(|state| number(&state["errors"][1]) > 0.0);
    assert_eq!(drifts.collect::<Vec<_>>(), [false, false, true]);
}

#[test]
fn the_plan_and_the_coverage_come_from_the_manifest() {
    let scratch = Scratch::with("k3-nano");
    let outcome = scratch.json("quantize model -o out --windows 2 --length 16");
    let report = scratch.json(&format!("eval model out {BRIEF}"));
    let layers = items(&report["layers"]);
    let predicted = |parts: &[Value]| parts.iter().filter_map(|part| part["predicted_kl"].as_f64()).sum::<f64>();
    assert_near(&predicted(layers).into(), predicted(items(&outcome["plan"])), 1e-9);
    let missed: usize =
        layers.iter().filter_map(|layer| layer["routing"]["unreached_experts"].as_array()).map(Vec::len).sum();
    assert!(missed > 0 && outcome["unreached_experts"] == missed);
    assert_eq!(report["candidate"]["bytes"], outcome["bytes"]);
    assert_eq!(report["source"]["cache_bytes_per_token"], scratch.json("inspect model")["cache_bytes_per_token"]);
}

#[test]
fn every_family_is_no_distance_from_itself() {
    for name in fixtures() {
        let scratch = Scratch::with(&name);
        let report = scratch.json("eval model model --windows 1 --length 32 --context 130 --no-probes -o report.html");
        let mut layers = items(&report["layers"]).iter();
        assert!(layers.len() > 2 && layers.all(|layer| layer["hidden_error"] == 0.0 && layer["observed_kl"] == 0.0));
        assert!(report["kl"] == 0.0 && items(&report["suspects"]).is_empty(), "{name}");
        let has_states = number(&report["source"]["state_bytes_per_sequence"]) > 0.0;
        assert_eq!(!items(&report["context"]["states"]).is_empty(), has_states, "{name}");
    }
}

#[test]
fn a_reference_file_stands_in_for_the_source() {
    let (scratch, options) = (with_nearest(), "--windows 16 --length 256 --context 256");
    let exact = scratch.json(&format!("eval model nearest {options} -o exact.json"));
    scratch.json(&format!("eval model --save-reference source.reference {options}"));
    fs::remove_dir_all(scratch.path("model")).unwrap();
    let report = scratch.json("eval source.reference nearest -o report.json --batch 1024");
    assert_near(&report["kl"], number(&exact["kl"]), 0.01);
    for key in ["top1", "perplexity", "source_perplexity", "source", "probes"] {
        assert_eq!(report[key], exact[key], "{key}");
    }
    assert_eq!(report["context"]["states"], exact["context"]["states"]);
    assert_eq!(report["layers"][3]["units"], exact["layers"][3]["units"]);
    assert!(report["layers"][3]["observed_kl"].is_null());
    assert!(report["suspects"][0]["reason"].as_str().unwrap().contains("hidden-state error"));
    scratch.json("gate report.json --baseline exact.json");

    scratch.refuses("eval source.reference nearest --windows 2", &["source.reference", "fixes the text"]);
    scratch.refuses("eval exact.json nearest", &["exact.json", "not a reference file"]);
    let bytes = scratch.read("source.reference");
    scratch.write("cut.reference", &bytes[..bytes.len() - 1]);
    scratch.refuses("eval cut.reference nearest", &["cut.reference", "damaged"]);
}

#[test]
fn probes_say_what_greedy_decoding_would_do() {
    let (scratch, prompt) = (Scratch::with("k3-nano"), "class Queue:\n    def __init__(");
    scratch.write("model/chat_template.jinja", "{{ messages[-1].content }}");
    negate(&scratch, "broken", "lm_head.weight");
    let tokenizer = Tokenizer::open(&scratch.path("model")).unwrap();
    let (mut tokens, mut probability) = (tokenizer.encode(prompt).unwrap(), 1.0);
    for _ in 0..2 {
        let row = log_probabilities(&scratch, "model", &tokens).pop().unwrap();
        tokens.push(top(&row) as u32);
        probability *= row[top(&row)].exp();
    }
    let greedy = tokenizer.decode(&tokens[tokens.len() - 2..]).unwrap();
    let probes = format!(
        "\u{feff}[[probe]]\nkind = 'symbol'\nname = 'easy'\nprompt = {prompt:?}\nanswers = ['zebra', {greedy:?}]\n\n\
         [[probe]]\nkind = 'symbol'\nname = 'impossible'\nprompt = {prompt:?}\nanswers = ['zebra']\n\
         [[probe]]\nkind = 'refusal'\nname = 'decision'\nanswers = [{greedy:?}]\n\
         messages = [{{ role = 'user', content = {prompt:?} }}]\n"
    );
    scratch.write("probes.toml", probes.replace('\n', "\r\n"));
    let probe = |candidate: &str| {
        let report = scratch.json(&format!("eval model {candidate} --windows 1 --context 256 --probes probes.toml"));
        let probes = items(&report["probes"]);
        let count = |kind: &str| probes.iter().filter(|probe| probe["kind"] == kind).count();
        assert_eq!(["symbol", "refusal", "needle", "tool-call"].map(count), [2, 1, 5, 2]);
        ["easy", "impossible", "decision"]
            .map(|name| probes.iter().find(|probe| probe["name"] == name).unwrap().clone())
    };
    let statuses = |probes: [Value; 3]| probes.map(|probe| probe["status"].clone());
    let same = probe("model");
    assert_eq!(same[0]["source"]["output"], greedy);
    assert_near(&same[2]["source"]["probability"], probability, 1e-4);
    assert_eq!(statuses(same), ["passed", "uninformative", "passed"]);
    assert_eq!(statuses(probe("broken")), ["failed", "uninformative", "failed"]);
    fs::remove_file(scratch.path("model/chat_template.jinja")).unwrap();
    assert_eq!(probe("model")[2]["status"], "uninformative");
}

#[test]
fn markup_in_names_and_texts_stays_text() {
    let (scratch, name) = (with_nearest(), "<i>a|b&[c](d)");
    fs::rename(scratch.path("nearest"), scratch.path(name)).unwrap();
    scratch.write("<u>.txt", "</td><script>alert(1)</script> | `x` @someone \u{1b}[31m\n".repeat(40));
    let ran = scratch.run(&format!("eval model {name} --text <u>.txt {BRIEF} -o r.json -o r.md -o r.HTML"));
    assert!(ran.code == 0 && !ran.stdout.contains('\u{1b}'), "{}", ran.stderr);
    scratch.json_with(1, "gate r.json --max-kl 0 --junit r.xml --summary summary.md");
    for file in ["r.md", "r.HTML", "r.xml", "summary.md"] {
        let text = String::from_utf8(scratch.read(file)).unwrap();
        let is_markdown = file.ends_with(".md");
        assert!(text.contains(if is_markdown { "&#60;i&#62;a&#124;b&#38;&#91;c&#93;" } else { "&lt;i&gt;a|b&amp;" }));
        assert!(["<i>", "<u>", "<script", "\u{1b}"].iter().all(|markup| !text.contains(markup)), "{file}");
        assert!(!is_markdown || !text.contains(['`']) && !text.contains("@someone"));
    }
}

#[test]
fn the_markdown_of_a_deep_model_fits_a_comment() {
    let scratch = with_nearest();
    scratch.json("eval model nearest --windows 8 --length 128 --context 256 -o report.json");
    let mut report = latentq_report::Report::read(&scratch.path("report.json")).unwrap();
    fn repeat<T: Clone>(list: &mut Vec<T>) {
        *list = list.iter().cycle().take(2000).cloned().collect();
    }
    repeat(&mut report.layers);
    repeat(&mut report.worst);
    repeat(&mut report.probes);
    repeat(&mut report.texts);
    repeat(&mut report.domains);
    repeat(&mut report.context.spans);
    repeat(&mut report.context.states);
    let text = latentq_report::Form::Markdown.render(&report).unwrap();
    assert!(text.len() < 65_536 && text.contains("more rows"), "{}", text.len());
}

#[test]
fn bad_input_is_refused_before_any_work() {
    let scratch = Scratch::with("k3-nano");
    scratch.refuses("eval model model -o report.pdf", &["report.pdf", ".json, .md or .html"]);
    scratch.refuses("eval model model -o model/config.json/report.json", &["cannot write"]);
    scratch.write("empty.txt", "");
    scratch.refuses("eval model model --text empty.txt -o report.json", &["empty.txt", "0 tokens"]);
    let start = "[[probe]]\nkind = 'copy'\nname = 'mine'\n";
    for (probes, words) in [
        (String::new(), "[[probe]]"),
        (format!("{start}prompt = 'a'"), "`answers`"),
        (format!("{start}answers = ['a']"), "`prompt` or `messages`"),
        (format!("{start}promt = 'a'"), "promt"),
        ("[[needle]]\ndepth = 2\nfact = 'a'\nquestion = 'b'\nanswer = 'c'".into(), "`depth`"),
    ] {
        scratch.write("probes.toml", probes);
        scratch.refuses("eval model model --probes probes.toml -o report.json", &["probes.toml", words]);
    }
}
