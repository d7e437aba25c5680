//! Runs the real program in a scratch folder.

#![allow(dead_code, reason = "each test program uses a part")]

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::Value;

/// Enough calibration for a test.
pub const QUICK: &str = "--windows 8 --length 128";

/// The repository. `LATENTQ_ROOT` and `LATENTQ_PROGRAM` let the tests run on a machine that did not build them.
pub fn root() -> PathBuf {
    env::var_os("LATENTQ_ROOT").map_or_else(|| Path::new(env!("CARGO_MANIFEST_DIR")).join("../.."), PathBuf::from)
}

/// `k3-nano`, or one of `tests/fixtures/families`.
pub fn fixture(name: &str) -> PathBuf {
    root().join("tests/fixtures").join(if name == "k3-nano" { "" } else { "families" }).join(name)
}

/// The name of every fixture.
pub fn fixtures() -> Vec<String> {
    let names = fixture("").read_dir().unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let mut names: Vec<_> = names
        .filter_map(|name| Some(name.strip_suffix(".expected.safetensors")?.to_owned()))
        .chain(["k3-nano".into()])
        .collect();
    names.sort();
    names
}

#[derive(Clone, Debug, PartialEq)]
pub struct Tensor {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

impl Tensor {
    pub fn floats(&self) -> Vec<f32> {
        bytemuck::pod_collect_to_vec(&self.bytes)
    }

    pub fn integers(&self) -> Vec<i64> {
        bytemuck::pod_collect_to_vec(&self.bytes)
    }
}

pub type Tensors = BTreeMap<String, Tensor>;

/// The tensors of a file, or of all weight files in a folder.
pub fn read_tensors(path: &Path) -> Tensors {
    if path.is_dir() {
        let files = path.read_dir().unwrap().map(|entry| entry.unwrap().path());
        return files
            .filter(|file| file.extension().is_some_and(|ending| ending == "safetensors"))
            .flat_map(|file| read_tensors(&file))
            .collect();
    }
    let bytes = fs::read(path).unwrap();
    let own = |(name, view): (String, TensorView)| {
        (name, Tensor { dtype: view.dtype(), shape: view.shape().to_vec(), bytes: view.data().to_vec() })
    };
    SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter().map(own).collect()
}

/// The largest relative distance between rows. NaN gives infinity.
pub fn distance(found: &[f32], expected: &[f32], width: usize) -> f32 {
    assert!(found.len() == expected.len() && !found.is_empty());
    let relative = |(found, expected): (&[f32], &[f32])| {
        let error: f32 = found.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
        (error / expected.iter().map(|value| value * value).sum::<f32>()).sqrt()
    };
    found
        .chunks(width)
        .zip(expected.chunks(width))
        .map(relative)
        .fold(0.0, |worst, row| if row.is_nan() { f32::INFINITY } else { worst.max(row) })
}

pub struct Ran {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

pub struct Scratch(tempfile::TempDir);

impl Scratch {
    /// A scratch folder with a copy of a fixture in `model`.
    pub fn with(name: &str) -> Self {
        let scratch = Self(tempfile::tempdir().unwrap());
        scratch.copy(&fixture(name), "model");
        if name != "k3-nano" {
            fs::copy(fixture("tokenizer.json"), scratch.path("model/tokenizer.json")).unwrap();
        }
        scratch
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn copy(&self, folder: &Path, to: &str) {
        fs::create_dir_all(self.path(to)).unwrap();
        for entry in folder.read_dir().unwrap().map(Result::unwrap) {
            fs::copy(entry.path(), self.path(to).join(entry.file_name())).unwrap();
        }
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    pub fn read_json(&self, name: &str) -> Value {
        serde_json::from_slice(&self.read(name)).unwrap()
    }

    pub fn edit_json(&self, name: &str, edit: impl FnOnce(&mut Value)) {
        let mut value = self.read_json(name);
        edit(&mut value);
        self.write(name, format!("{value:#}"));
    }

    /// Edits a folder's manifest, and gives it the checksum to match.
    pub fn edit_manifest(&self, folder: &str, edit: impl FnOnce(&mut Value)) {
        let name = format!("{folder}/latentq.json");
        self.edit_json(&name, |manifest| {
            edit(manifest);
            manifest["checksum"] = "0".repeat(32).into();
        });
        let checksum = hash(&self.read(&name));
        self.edit_json(&name, |manifest| manifest["checksum"] = checksum.into());
    }

    pub fn tensors(&self, name: &str) -> Tensors {
        read_tensors(&self.path(name))
    }

    /// Rewrites a folder's only weight file.
    pub fn edit_tensors(&self, folder: &str, edit: impl FnOnce(&mut Tensors)) {
        let mut tensors = self.tensors(folder);
        edit(&mut tensors);
        let views = tensors
            .iter()
            .map(|(name, tensor)| (name, TensorView::new(tensor.dtype, tensor.shape.clone(), &tensor.bytes).unwrap()));
        self.write(&format!("{folder}/model.safetensors"), safetensors::serialize(views, None).unwrap());
    }

    /// The names in a folder, sorted.
    pub fn list(&self, folder: &str) -> Vec<String> {
        let mut names: Vec<_> = self
            .path(folder)
            .read_dir()
            .unwrap()
            .map(|entry| entry.unwrap().file_name().into_string().unwrap())
            .collect();
        names.sort();
        names
    }

    pub fn command(&self, arguments: &str) -> Command {
        let mut command =
            Command::new(env::var_os("LATENTQ_PROGRAM").unwrap_or_else(|| env!("CARGO_BIN_EXE_latentq").into()));
        command
            .args(arguments.split_whitespace())
            .current_dir(self.0.path())
            .env("HF_HUB_OFFLINE", "1")
            .env("HF_HOME", self.path("hub"));
        command
    }

    pub fn run(&self, arguments: &str) -> Ran {
        let output = self.command(arguments).output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Ran { code: output.status.code().unwrap_or(-1), stdout, stderr }
    }

    /// The JSON of a command that must end with this exit code.
    #[track_caller]
    pub fn json_with(&self, code: i32, arguments: &str) -> Value {
        let ran = self.run(&format!("{arguments} --json"));
        assert_eq!(ran.code, code, "`{arguments}` printed:\n{}{}", ran.stdout, ran.stderr);
        serde_json::from_str(&ran.stdout).unwrap()
    }

    #[track_caller]
    pub fn json(&self, arguments: &str) -> Value {
        self.json_with(0, arguments)
    }

    /// A command that must not run, must say all of `words`, and must leave nothing behind.
    #[track_caller]
    pub fn refuses(&self, arguments: &str, words: &[&str]) {
        let (before, ran) = (self.list(""), self.run(arguments));
        assert_eq!((ran.code, ran.stdout.as_str()), (2, ""), "`{arguments}` printed:\n{}", ran.stderr);
        assert!(
            words.iter().all(|word| ran.stderr.contains(word)),
            "`{arguments}` should say {words:?}:\n{}",
            ran.stderr
        );
        assert_eq!(self.list(""), before);
    }

    /// The logits of a folder for some token ids.
    pub fn logits(&self, folder: &str, tokens: &[i64], options: &str) -> Tensor {
        self.write("ids.json", format!("{tokens:?}"));
        self.json(&format!("logits {folder} --tokens ids.json -o logits.safetensors {options}"));
        self.tensors("logits.safetensors").remove("logits").unwrap()
    }
}

/// A hash as manifests have them.
pub fn hash(bytes: &[u8]) -> String {
    blake3::hash(bytes).to_hex()[..32].to_owned()
}

#[track_caller]
pub fn number(value: &Value) -> f64 {
    value.as_f64().filter(|number| number.is_finite()).unwrap_or_else(|| panic!("{value} is not a number"))
}
