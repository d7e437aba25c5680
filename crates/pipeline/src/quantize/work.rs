//! What a run of `quantize` keeps in its work folder, so that another run can go on from it.
//!
//! | Name | Holds |
//! |---|---|
//! | `job.json` | What the work is for. It is never used for anything else |
//! | `sensitivity.json` | The measured sensitivity |
//! | `attempt.json` | Which of `--max-kl`'s plans is being carried out |
//! | `new`, `written/` | The output so far, and a receipt for each unit that is in it |
//! | `parts/` | Units that tasks have solved |
//! | `log.txt`, `log-task-N.txt` | What each run did |

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use latentq_checkpoint::manifest::UnitCoverage;
use latentq_checkpoint::{digest, read_json};
use same_file::Handle;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::host::files::{lock, remove};
use crate::host::staging::Staging;
use crate::{Event, Events, Step};

const JOB: &str = "job.json";
const WRITTEN: &str = "written";

/// All that a unit's rounding depends on.
#[derive(PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub producer: String,
    /// The stamp of its files.
    pub source: String,
    pub options: Value,
    pub on_gpu: bool,
    /// The hash of the calibration windows.
    pub text: Option<String>,
}

impl Job {
    fn difference(&self, other: &Self) -> Option<&'static str> {
        let differences = [
            (self.producer != other.producer, "another version of latentq"),
            (self.source != other.source, "a source whose files have changed"),
            (self.options != other.options, "other options"),
            (self.on_gpu != other.on_gpu, "another kind of device"),
            (self.text != other.text, "other calibration text"),
        ];
        differences.into_iter().find_map(|(differs, what)| differs.then_some(what))
    }
}

/// A unit that is rounded, and how that went.
#[derive(Clone, Serialize, Deserialize)]
pub struct Rounded {
    pub unit: String,
    pub format: String,
    pub coverage: UnitCoverage,
}

/// Says that a unit's tensors were stored. Nothing waits for the disk, so it counts only if their hash still holds.
#[derive(Serialize, Deserialize)]
pub struct Receipt {
    pub rounded: Rounded,
    /// Their names and sizes, in the order of their storing.
    pub tensors: Vec<(String, usize)>,
    pub hash: String,
}

impl Receipt {
    pub fn names(&self) -> Vec<&str> {
        self.tensors.iter().map(|(name, _)| name.as_str()).collect()
    }
}

/// The name of a unit's file in `folder`. A unit's own name may hold anything.
pub fn file_of(folder: &str, unit: &str, extension: &str) -> String {
    format!("{folder}/{}.{extension}", digest(unit.as_bytes()))
}

/// What to tell a user whose run has left its work folder behind.
pub fn how_to_resume(folder: &Path) -> String {
    format!("The finished work and a log are in {}; the same command goes on from there", folder.display())
}

pub struct Work {
    pub staging: Staging,
    step: Step,
    _task_lock: Option<Handle>,
}

impl Work {
    /// Tasks share the folder with each other, and any other step has it alone.
    pub fn open(target: &Path, step: Step) -> Result<Self> {
        let staging = Staging::open(target, step.task().is_some())?;
        let task_lock = step.task().map(|task| lock(&staging.root().join(format!("lock-task-{task}")), false));
        Ok(Self { _task_lock: task_lock.transpose()?, staging, step })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.staging.root().join(name)
    }

    /// Nothing, if the file is missing or was cut short.
    pub fn load<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        read_json(&self.path(name)).ok()
    }

    fn store(&self, name: &str, value: &impl Serialize) -> Result<()> {
        let (path, text) = (self.path(name), serde_json::to_vec(value)?);
        let written = path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(&path, text));
        written.with_context(|| format!("cannot write {}; check the free space", path.display()))
    }

    /// Stores a result, after which the folder is worth keeping.
    pub fn save(&self, name: &str, value: &impl Serialize) -> Result<()> {
        self.store(name, value).map(|()| self.staging.keep(true))
    }

    /// Makes sure that all in the folder is for this job. A step that does not plan fails if it is not.
    pub fn dedicate(&self, job: &Job, events: Events) -> Result<()> {
        let (earlier, folder) = (self.load::<Job>(JOB), self.staging.root().display());
        match (earlier.map(|earlier| earlier.difference(job)), self.step.plans()) {
            (Some(None), _) => return Ok(()),
            (None, false) => return self.require_planner(),
            (Some(Some(what)), false) => {
                bail!("{folder} was planned with {what}; give every step the same command, or plan again")
            }
            (Some(Some(what)), true) => {
                // First, so that a kill while the rest is removed leaves nothing that claims it.
                remove(&self.path(JOB))?;
                self.staging.clear()?;
                events.note(format!("Starting afresh: the work in {folder} was for {what}"));
            }
            (None, true) if self.staging.is_kept() => self.staging.clear()?,
            (None, true) => {}
        }
        self.store(JOB, job)
    }

    /// Fails unless this step may do what planning has left undone.
    pub fn require_planner(&self) -> Result<()> {
        let folder = self.staging.root().display();
        ensure!(self.step.plans(), "{folder} holds no plan; run this command with `--step plan` first");
        Ok(())
    }

    /// Removes the output so far, unless it has this layout.
    pub fn lay_out(&self, layout: &str) -> Result<()> {
        const LAYOUT: &str = "layout.json";
        if self.load::<String>(LAYOUT).is_none_or(|earlier| earlier != layout) {
            [self.path(LAYOUT), self.path(WRITTEN), self.staging.folder()].iter().try_for_each(|path| remove(path))?;
            self.store(LAYOUT, &layout)?;
        }
        Ok(())
    }

    /// The receipt of a unit in the output.
    pub fn written(&self, unit: &str) -> Option<Receipt> {
        self.load(&file_of(WRITTEN, unit, "json"))
    }

    pub fn record_written(&self, receipt: &Receipt) -> Result<()> {
        self.log(&format!("Wrote {} as {}", receipt.rounded.unit, receipt.rounded.format));
        self.save(&file_of(WRITTEN, &receipt.rounded.unit, "json"), receipt)
    }

    pub fn log(&self, text: &str) {
        let name = self.step.task().map_or("log.txt".into(), |task| format!("log-task-{task}.txt"));
        let seconds = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let line = format!("{} {text}\n", chrono::DateTime::from_timestamp_secs(seconds as i64).unwrap_or_default());
        // A log that cannot be written is no reason to lose a run.
        let log = File::options().create(true).append(true).open(self.path(&name));
        let _ = log.and_then(|mut log| log.write_all(line.as_bytes()));
    }

    pub fn hear(&self, event: &Event) {
        match event {
            Event::Started { phase, .. } => self.log(phase),
            Event::Note(text) => self.log(text),
            Event::Advanced(_) => {}
        }
    }
}
