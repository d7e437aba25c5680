//! Runs that are interrupted, divided or short of memory end in the bytes of one that was not.

use std::fs;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};

use latentq::{Event, Events, Outcome, Recipe, quantize};
use serde_json::Value;

use crate::support::{Scratch, number};

const RECIPE: &str = "windows = 8\nlength = 64\ntext = 'held-out.txt'\ndevice = 'cpu'\n";
const OUTPUTS: [&str; 2] = ["out", "out.gguf"];

fn scratch_with(fixture: &str, options: &str) -> Scratch {
    let scratch = Scratch::with(fixture);
    scratch.write("held-out.txt", "The score is taken on this sentence, over and over again. ".repeat(50));
    scratch.write("recipe.toml", format!("{RECIPE}{options}"));
    scratch
}

fn command(output: &str) -> String {
    format!("quantize model -o {output} --recipe recipe.toml")
}

/// Every file of an output.
fn contents(scratch: &Scratch, output: &str) -> Vec<(String, Vec<u8>)> {
    if scratch.path(output).is_file() {
        return vec![(String::new(), scratch.read(output))];
    }
    scratch.list(output).into_iter().map(|name| (name.clone(), scratch.read(&format!("{output}/{name}")))).collect()
}

/// Checks that `output` is what a single run gives, and that its work folder is gone.
#[track_caller]
fn assert_as_in_one_run(scratch: &Scratch, output: &str) {
    scratch.json(&format!("{} --force", command(&format!("whole-{output}"))));
    assert!(contents(scratch, output) == contents(scratch, &format!("whole-{output}")), "{output} differs");
    assert!(!scratch.path(&format!("{output}.latentq-work")).exists());
}

/// Runs the job in this process, and does `action` when rounding has taken `steps` steps.
fn run_and_midway(scratch: &Scratch, output: &str, steps: usize, action: impl Fn() + Sync) -> anyhow::Result<Outcome> {
    let (recipe, left) = (Recipe::read(&scratch.path("recipe.toml"))?, AtomicUsize::new(usize::MAX));
    let hear = |event| match event {
        Event::Started { phase, .. } if phase.ends_with("ounding") => left.store(steps, Ordering::Relaxed),
        Event::Advanced(_) if left.fetch_sub(1, Ordering::Relaxed) == 1 => action(),
        _ => {}
    };
    quantize(&scratch.path("model"), &scratch.path(output), &recipe, Events(&hear))
}

fn interrupt(scratch: &Scratch, output: &str, steps: usize) {
    let stop = || std::panic::resume_unwind(Box::new("interrupted"));
    if let Ok(ended) = catch_unwind(AssertUnwindSafe(|| run_and_midway(scratch, output, steps, stop))) {
        panic!("the run ended before it was interrupted: {:?}", ended.map(|_| ()));
    }
}

/// In stages: the embedding, a mixer and its experts.
const ONE_LAYER: usize = 3;

#[test]
fn a_rerun_goes_on_from_the_last_finished_layer() {
    let cases = [("out", ""), ("out", "activations = 'nvfp4'\nshard-size = '100kB'"), ("out.gguf", "")];
    for (output, options) in cases {
        let scratch = scratch_with("granitemoe", options);
        interrupt(&scratch, output, ONE_LAYER);
        assert!(!scratch.path(output).exists());
        assert_ne!(scratch.run(&format!("validate {output}.latentq-work/new --engine vllm")).code, 0);
        assert!(String::from_utf8(scratch.read(&format!("{output}.latentq-work/log.txt"))).unwrap().contains("Wrote"));

        let ran = scratch.run(&format!("{} --json --threads 3", command(output)));
        assert_eq!(serde_json::from_str::<Value>(&ran.stdout).unwrap()["reused_layers"], 1, "{}", ran.stderr);
        assert!(!ran.stderr.contains("Measuring sensitivity"));
        assert_as_in_one_run(&scratch, output);
    }
}

#[test]
fn work_that_never_reached_the_disk_is_done_again() {
    for (output, file) in [("out", "new/model.safetensors"), ("out.gguf", "new")] {
        let scratch = scratch_with("granitemoe", "method = 'nearest'");
        interrupt(&scratch, output, 1);
        let file = format!("{output}.latentq-work/{file}");
        scratch.write(&file, vec![0; scratch.read(&file).len() / 2]);
        assert_eq!(scratch.json(&command(output))["reused_layers"], 0);
        assert_as_in_one_run(&scratch, output);
    }
}

#[test]
fn work_for_another_source_option_or_text_is_never_used() {
    type Change = fn(&Scratch);
    let changes: [(Change, &str); 4] = [
        (|scratch| scratch.write("recipe.toml", format!("{RECIPE}calibration = 'a.txt'\nseed = 1")), "other options"),
        (|scratch| scratch.write("a.txt", "Some other words to calibrate on. ".repeat(99)), "other calibration text"),
        (|scratch| scratch.edit_json("model/config.json", |config| config["rms_norm_eps"] = 0.1.into()), "changed"),
        (
            |scratch| {
                let path = scratch.path("model/model.safetensors");
                let (modified, mut bytes) = (path.metadata().unwrap().modified().unwrap(), fs::read(&path).unwrap());
                *bytes.iter_mut().nth_back(1).unwrap() ^= 1;
                fs::write(&path, bytes).unwrap();
                if cfg!(unix) {
                    fs::File::open(path).unwrap().set_modified(modified).unwrap();
                }
            },
            "changed",
        ),
    ];
    for (change, cause) in changes {
        let scratch = scratch_with("granitemoe", "calibration = 'a.txt'");
        scratch.write("a.txt", "A few words to calibrate on. ".repeat(99));
        interrupt(&scratch, "out", ONE_LAYER);
        change(&scratch);
        let ran = scratch.run(&command("out"));
        assert!(ran.stderr.contains(cause) && !ran.stderr.contains("Resuming"), "{}", ran.stderr);
        assert_as_in_one_run(&scratch, "out");
    }
}

#[test]
fn a_mistyped_rerun_leaves_the_work_alone() {
    let scratch = scratch_with("granitemoe", "");
    interrupt(&scratch, "out", ONE_LAYER);
    scratch.refuses(&format!("{} --calibration nowhere.txt", command("out")), &["nowhere.txt"]);
    assert_eq!(scratch.json(&command("out"))["reused_layers"], 1);
}

#[test]
fn a_second_run_into_one_output_is_refused() {
    let scratch = scratch_with("granitemoe", "method = 'nearest'");
    let others =
        [command("out"), command("out/") + " --step solve --task 0 --tasks 1", "convert model -o out --to bf16".into()];
    let refuse_all = || others.iter().for_each(|other| scratch.refuses(other, &["another run"]));
    run_and_midway(&scratch, "out", 1, refuse_all).unwrap();
    assert_as_in_one_run(&scratch, "out");
}

#[test]
fn a_source_that_changes_midway_gives_no_output() {
    let scratch = scratch_with("granitemoe", "method = 'nearest'");
    let touch = || {
        let file = fs::File::options().write(true).open(scratch.path("model/model.safetensors")).unwrap();
        file.set_modified(std::time::UNIX_EPOCH).unwrap();
    };
    let error = format!("{:#}", run_and_midway(&scratch, "out", 1, touch).unwrap_err());
    assert!(error.contains("model.safetensors changed") && !scratch.path("out").exists(), "{error}");
}

#[test]
fn an_earlier_output_stays_until_the_new_one_is_whole() {
    let scratch = scratch_with("granitemoe", "method = 'nearest'\nforce = true");
    scratch.json("quantize model -o out --method nearest --uniform");
    let earlier = contents(&scratch, "out");
    interrupt(&scratch, "out", 1);
    assert!(contents(&scratch, "out") == earlier);
    scratch.json(&command("out"));
    assert_as_in_one_run(&scratch, "out");

    fs::create_dir(scratch.path("other.latentq-work")).unwrap();
    scratch.write("other.latentq-work/notes.txt", "mine");
    scratch.refuses(&command("other"), &["not a work folder"]);
    scratch.write("other.gguf", "GGUF, but not ours");
    scratch.refuses(&command("other.gguf"), &["other.gguf exists and is not"]);
    scratch.refuses(&command("model/inside.gguf"), &["overlaps the source"]);
}

#[test]
fn steps_in_any_order_and_number_give_the_bytes_of_one_run() {
    for (fixture, output, tasks) in [("k3-nano", "out", 3), ("granitemoe", "out.gguf", 2), ("llama", "out", 5)] {
        let scratch = scratch_with(fixture, "bits = 11");
        let step = |step: &str| format!("{} --tasks {tasks} --step {step}", command(output));
        scratch.refuses(&step("solve --task 0"), &["--step plan"]);
        scratch.json(&step("plan"));
        scratch.refuses(&step("solve --task 0 --seed 1"), &["other options"]);
        scratch.refuses(&step("assemble"), &["have not finished"]);
        (0..tasks).rev().for_each(|task| drop(scratch.json(&step(&format!("solve --task {task}")))));
        let ran = scratch.run(&step("assemble"));
        assert!(ran.code == 0 && !ran.stderr.contains("Calibrating"), "{}", ran.stderr);
        assert_as_in_one_run(&scratch, output);
    }
}

#[test]
fn a_damaged_part_is_caught_and_only_it_is_solved_again() {
    let scratch = scratch_with("granitemoe", "uniform = true");
    let step = |step: &str| format!("{} --tasks 1 --step {step}", command("out"));
    scratch.json(&step("plan"));
    scratch.json(&step("solve --task 0"));
    let part = scratch.list("out.latentq-work/parts").into_iter().find(|name| name.ends_with(".bin")).unwrap();
    let part = format!("out.latentq-work/parts/{part}");
    let mut bytes = scratch.read(&part);
    bytes[100] ^= 1;
    scratch.write(&part, bytes);
    scratch.refuses(&step("assemble"), &[&part, "damaged"]);
    assert_eq!(scratch.json(&step("solve --task 0"))["reused_layers"], 1);
    scratch.json(&step("assemble"));
    assert_as_in_one_run(&scratch, "out");
}

#[test]
fn a_task_on_each_local_device_gives_the_bytes_of_one_run() {
    for output in OUTPUTS {
        let scratch = scratch_with("granitemoe", "");
        let ran = scratch.run(&format!("{} --devices cpu,cpu", command(output)));
        assert!(ran.code == 0 && ran.stderr.contains("[solve --task 1] Calibrating"), "{}", ran.stderr);
        assert_as_in_one_run(&scratch, output);
    }
}

#[cfg(unix)]
#[test]
fn a_job_script_keeps_the_users_words_as_they_are() {
    let (scratch, output) = (scratch_with("llama", "method = 'nearest'"), "it's $(touch oops) `x`;\n#SBATCH \"*");
    let shown = scratch
        .command("quantize model --recipe recipe.toml --slurm --tasks 1 --dry-run --json -o")
        .arg(output)
        .output();
    let shown: Value = serde_json::from_slice(&shown.unwrap().stdout).unwrap();
    for job in shown["jobs"].as_array().unwrap() {
        let mut shell = std::process::Command::new("sh");
        shell.args(["-c", job["script"].as_str().unwrap()]).env("SLURM_ARRAY_TASK_ID", "0");
        assert!(shell.current_dir(scratch.path("")).output().unwrap().status.success(), "{job}");
    }
    assert!(scratch.path(output).join("latentq.json").exists() && !scratch.path("oops").exists());
}

#[test]
fn spilled_activations_give_the_same_bytes() {
    let scratch = scratch_with("k3-nano", "edge-layers = 0\nuniform = true");
    let recipe = String::from_utf8(scratch.read("recipe.toml")).unwrap();
    scratch.write("recipe.toml", recipe.replace("windows = 8", "windows = 1500"));
    let ran = scratch.run(&format!("{} --memory 200MiB --threads 2", command("out")));
    assert!(ran.code == 0 && ran.stderr.contains("Activations: up to"), "{}", ran.stderr);
    assert_as_in_one_run(&scratch, "out");
}

#[test]
fn what_cannot_fit_is_refused_before_any_work() {
    let scratch = scratch_with("llama", "method = 'nearest'");
    scratch.refuses("quantize model -o out --memory 1MB", &["memory", "1.0 MB"]);
    scratch.refuses("eval model model --memory 1MB", &["memory", "1.0 MB"]);

    // A tensor that would fill the disk, and that takes no room as long as it is a hole.
    let bytes = 1u64 << 43;
    let header = format!(r#"{{"visual.huge":{{"dtype":"U8","shape":[{bytes}],"data_offsets":[0,{bytes}]}}}}"#);
    fs::rename(scratch.path("model/model.safetensors"), scratch.path("model/a.safetensors")).unwrap();
    scratch.write("model/b.safetensors", [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat());
    let huge = fs::File::options().write(true).open(scratch.path("model/b.safetensors")).unwrap();
    huge.set_len(8 + header.len() as u64 + bytes).unwrap();
    assert!(number(&scratch.json("inspect model")["bytes"]) > 8e12);
    scratch.refuses(&command("out"), &["8.8 TB more of its disk"]);
    scratch.refuses("convert model -o out --to compressed-tensors", &["8.8 TB more of its disk"]);
}
