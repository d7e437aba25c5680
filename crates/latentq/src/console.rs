//! Progress and messages on stderr: bars on a terminal, and plain lines anywhere else.

use std::collections::HashMap;
use std::io::{IsTerminal, Write};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::{HumanDuration, ProgressBar, ProgressStyle};
use latentq_pipeline::{Event, Halt, how_to_resume, supervise};

/// Between two plain lines of progress.
const QUIET: Duration = Duration::from_secs(15);

struct Phase {
    name: &'static str,
    bar: ProgressBar,
    last_line: Instant,
}

pub struct Console {
    phase: Arc<Mutex<Option<Phase>>>,
}

impl Default for Console {
    /// The console also has the last word when the process is interrupted or outgrows its memory.
    fn default() -> Self {
        let console = Self { phase: Arc::default() };
        let last = Self { phase: console.phase.clone() };
        if let Err(error) = supervise(trim_heap, move |halt, kept| last.halt(halt, kept)) {
            line(&format!("Ctrl-C may leave files behind, and --memory may not hold: {error}"));
        }
        console
    }
}

/// mimalloc keeps freed memory for a second, in which a run on a CPU frees several times what it holds.
fn trim_heap() {
    unsafe extern "C" {
        safe fn mi_collect(force: bool);
    }
    mi_collect(true);
}

fn line(text: &str) {
    // A closed stderr is no reason to lose a run.
    let _ = writeln!(std::io::stderr(), "{text}");
}

impl Console {
    fn phase(&self) -> std::sync::MutexGuard<'_, Option<Phase>> {
        self.phase.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }

    pub fn say(&self, text: &str) {
        match &*self.phase() {
            Some(phase) => phase.bar.suspend(|| line(text)),
            None => line(text),
        }
    }

    /// Ends the current phase, with a line on its time if it `succeeded`.
    pub fn finish(&self, succeeded: bool) {
        if let Some(phase) = self.phase().take() {
            phase.bar.finish_and_clear();
            if succeeded {
                line(&format!("{}: done in {:.2} s", phase.name, phase.bar.elapsed().as_secs_f64()));
            }
        }
    }

    fn halt(&self, halt: Halt, kept: &[PathBuf]) -> ! {
        self.finish(false);
        kept.iter().for_each(|folder| line(&how_to_resume(folder)));
        line(&format!("error: {halt}"));
        halt.end_process()
    }

    pub fn hear(&self, event: Event) {
        match event {
            Event::Note(text) => self.say(&text),
            Event::Started { phase: name, steps } => {
                self.finish(true);
                let style = ProgressStyle::with_template("{prefix} {wide_bar} {percent:>3}%, {eta} left")
                    .expect("a valid template");
                let bar = ProgressBar::new(steps as u64).with_style(style).with_prefix(name);
                bar.tick();
                *self.phase() = Some(Phase { name, bar, last_line: Instant::now() });
            }
            Event::Advanced(steps) => {
                let Some(Phase { name, bar, last_line }) = &mut *self.phase() else { return };
                bar.inc(steps as u64);
                if !std::io::stderr().is_terminal() && last_line.elapsed() > QUIET {
                    *last_line = Instant::now();
                    line(&format!(
                        "{name}: {}%, {} left",
                        100 * bar.position() / bar.length().unwrap_or(1).max(1),
                        HumanDuration(bar.eta())
                    ));
                }
            }
        }
    }

    /// The folder of a model that is given as a folder or a Hub id.
    pub fn locate(&self, model: &str) -> Result<PathBuf> {
        let files = Mutex::new(HashMap::new());
        latentq_hub::resolve(model, &|download| {
            let mut files = files.lock().expect("no panic while locked");
            if files.is_empty() {
                self.hear(Event::Started { phase: "Downloading", steps: 0 });
            }
            let before = files.insert(download.file, download.done);
            if let (None, Some(phase)) = (before, &*self.phase()) {
                phase.bar.inc_length(download.total);
            }
            self.hear(Event::Advanced(download.done.saturating_sub(before.unwrap_or(0)) as usize));
        })
    }
}
