//! One run as several processes. Each is this very command with `--step` added, so they cannot disagree.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::{env, thread};

use anyhow::{Context, Result, anyhow, ensure};
use clap::ValueEnum;
use latentq_pipeline::{Recipe, Step, slurm};
use serde_json::json;

use crate::commands::Printout;
use crate::console::Console;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum StepName {
    /// Measure sensitivity and fix the plan
    Plan,
    /// Round one task's layers
    Solve,
    /// Check every task's parts, then write, validate and score
    Assemble,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Several GPUs or machines")]
pub struct Division {
    /// Run a task on each of this machine's devices, such as cuda:0,cuda:1
    #[arg(long, value_name = "LIST", value_delimiter = ',', conflicts_with_all = ["slurm", "tasks", "device"])]
    devices: Vec<String>,
    /// Submit the steps as Slurm jobs; --dry-run shows them instead
    #[arg(long, requires = "tasks")]
    slurm: bool,
    /// An option for sbatch, as in --sbatch=--partition=gpu; repeatable
    #[arg(long, value_name = "OPTION", allow_hyphen_values = true, requires = "slurm")]
    sbatch: Vec<String>,
    /// How many tasks share the layers, for --slurm or --step
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    tasks: Option<u16>,
    /// Do one step alone, for any other scheduler
    #[arg(long, ignore_case = true, conflicts_with = "dry_run")]
    step: Option<StepName>,
    /// Which task `--step solve` is, from 0
    #[arg(long, value_name = "I", requires = "step", required_if_eq("step", "solve"))]
    task: Option<usize>,
}

/// This process's command line: the program and all up to its verb, and the rest.
fn command_line() -> Result<[Vec<String>; 2]> {
    let words = [env::current_exe()?.into_os_string()].into_iter().chain(env::args_os().skip(1));
    let words = words.map(|word| word.into_string().map_err(|word| anyhow!("{} is not UTF-8", word.display())));
    let mut words = words.collect::<Result<Vec<_>>>()?;
    let rest = words.split_off(1 + words.iter().position(|word| word == "quantize").context("no verb")?);
    Ok([words, rest])
}

/// Runs a step to its end, and passes on what it says.
fn run_step(step: &[&str], console: &Console) -> Result<()> {
    let ([command, arguments], name) = (command_line()?, step.join(" "));
    let mut child = Command::new(&command[0]);
    child.args(&command[1..]).arg("--step").args(step).args(arguments).stdout(Stdio::null()).stderr(Stdio::piped());
    let mut child = child.spawn().with_context(|| format!("cannot start {}", command[0]))?;
    let lines = BufReader::new(child.stderr.take().expect("a pipe")).lines();
    lines.map_while(Result::ok).for_each(|line| console.say(&format!("[{name}] {line}")));
    let status = child.wait()?;
    ensure!(status.success(), "`--step {name}` failed ({status}); the same command goes on from what is finished");
    Ok(())
}

impl Division {
    fn tasks(&self) -> Result<usize> {
        let listed = Some(self.devices.len()).filter(|&count| count > 0);
        listed.or(self.tasks.map(usize::from)).context("say how many tasks there are with --tasks N")
    }

    /// Whether this process only submits jobs.
    pub fn submits(&self) -> bool {
        self.slurm && self.step.is_none()
    }

    /// What this process does itself.
    pub fn step(&self) -> Result<Step> {
        ensure!(self.task.is_none() || self.step == Some(StepName::Solve), "--task goes with --step solve");
        ensure!(self.tasks.is_none() || self.slurm || self.step.is_some(), "--tasks goes with --slurm or --step");
        Ok(match (self.step, self.task) {
            (None, _) if self.devices.is_empty() => Step::Whole,
            (Some(StepName::Plan), _) => Step::Plan,
            (_, Some(task)) => {
                let tasks = self.tasks()?;
                ensure!(task < tasks, "--task counts from 0, so it must be under {tasks}");
                Step::Solve { task, tasks }
            }
            _ => Step::Assemble { tasks: self.tasks()? },
        })
    }

    /// Gives this process its device and, if it is one of several on this machine, its share of the rest.
    pub fn place(&self, recipe: &mut Recipe) {
        let (Some(device), compute) = (self.devices.get(self.task.unwrap_or(0)), &mut recipe.compute) else { return };
        compute.device = Some(device.clone());
        if self.task.is_some() {
            let cores = thread::available_parallelism().map_or(1, usize::from);
            let threads = compute.threads.map_or(cores, usize::from).div_ceil(self.devices.len());
            (compute.threads, compute.host) = (threads.try_into().ok(), compute.host.share(self.devices.len()));
        }
    }

    /// Under `--devices`, does the steps before the last.
    pub fn run_tasks(&self, console: &Console) -> Result<()> {
        if self.devices.is_empty() || self.step.is_some() {
            return Ok(());
        }
        run_step(&["plan"], console)?;
        thread::scope(|scope| {
            let start = |task: usize| scope.spawn(move || run_step(&["solve", "--task", &task.to_string()], console));
            let tasks: Vec<_> = (0..self.devices.len()).map(start).collect();
            tasks.into_iter().try_for_each(|task| task.join().expect("no panic while waiting"))
        })
    }

    pub fn submit(&self, recipe: &Recipe) -> Result<Printout> {
        let [command, mut arguments] = command_line()?;
        arguments.retain(|word| word != "--dry-run");
        let mut jobs = slurm::jobs(&command, &arguments, recipe, self.tasks()?, &self.sbatch)?;
        if !recipe.dry_run {
            slurm::submit(&mut jobs)?;
        }
        let describe = |job: &slurm::Job| match &job.id {
            Some(id) => format!("Submitted job {id}: {}\n", job.step),
            None => format!("# sbatch {}\n{}\n", job.options.join(" "), job.script),
        };
        Printout::new(&json!({"jobs": jobs}), jobs.iter().map(describe).collect())
    }
}
