//! Writes the steps of a run as Slurm jobs, and submits them. Slurm does the waiting and the retries.

use std::io::Write;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;

use crate::Recipe;

/// A task that the kernel kills, as for memory that a neighbour took, goes back into the queue and resumes.
const REQUEUE_IF_KILLED: &str = r#"status=$?
if [ "$status" -eq 137 ] && [ "${SLURM_RESTART_COUNT:-0}" -lt 3 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
"#;

/// One step of a run, as a job that waits for the one before.
#[derive(Clone, Debug, Serialize)]
pub struct Job {
    /// The step's name.
    pub step: &'static str,
    /// What `sbatch` is told.
    pub options: Vec<String>,
    /// The batch script.
    pub script: String,
    /// Slurm's number for it, once it is submitted.
    pub id: Option<String>,
}

/// The three jobs. `command` is the program and its verb, and `arguments` what follows. `extra` options win.
pub fn jobs(
    command: &[String],
    arguments: &[String],
    recipe: &Recipe,
    tasks: usize,
    extra: &[String],
) -> Result<Vec<Job>> {
    let [command, arguments] = [command, arguments].map(|words| shlex::try_join(words.iter().map(String::as_str)));
    let (command, arguments, compute) = (command?, arguments?, &recipe.compute);
    let is_on_cpu = compute.device.as_deref().is_some_and(|device| device.eq_ignore_ascii_case("cpu"));
    let job = |step| {
        let mut options = vec![format!("--job-name=latentq-{step}")];
        options.extend(["--nodes=1", "--requeue", "--open-mode=append", "--kill-on-invalid-dep=yes"].map(String::from));
        options.extend((step == "solve").then(|| format!("--array=0-{}", tasks - 1)));
        options.extend((recipe.is_calibrated() && !is_on_cpu).then(|| "--gres=gpu:1".into()));
        options.extend(compute.threads.map(|threads| format!("--cpus-per-task={threads}")));
        options.extend(compute.host.memory.map(|cap| format!("--mem={}M", cap.0.div_ceil(1 << 20))));
        options.extend_from_slice(extra);
        let task = if step == "solve" { r#" --task "$SLURM_ARRAY_TASK_ID""# } else { "" };
        let script = format!("#!/bin/sh\n{command} --step {step}{task} {arguments}\n{REQUEUE_IF_KILLED}");
        Job { step, options, script, id: None }
    };
    Ok(["plan", "solve", "assemble"].map(job).into())
}

fn sbatch(job: &Job, after: Option<&str>) -> Result<String> {
    let mut command = Command::new("sbatch");
    command.arg("--parsable").args(&job.options).args(after.map(|id| format!("--dependency=afterok:{id}")));
    let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let mut child = child.context("cannot run sbatch; submit from a machine that has Slurm, or use --step")?;
    // If it has refused its options and gone, its message says more than a broken pipe would.
    let _ = child.stdin.take().expect("a pipe").write_all(job.script.as_bytes());
    let output = child.wait_with_output()?;
    let [answer, complaint] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    if !output.status.success() {
        let (step, options) = (job.step, job.options.join(" "));
        bail!("sbatch refused the {step} job ({options}); --sbatch adds or overrides an option: {}", complaint.trim());
    }
    // A cluster's name may follow the number.
    let id = answer.trim().lines().last().and_then(|line| line.split(';').next()).unwrap_or_default();
    ensure!(id.parse::<u64>().is_ok(), "sbatch gave no job number, but `{}`", answer.trim());
    Ok(id.into())
}

/// Submits all of the jobs, or none.
pub fn submit(jobs: &mut [Job]) -> Result<()> {
    let mut ids = Vec::<String>::new();
    for job in jobs {
        let cancel = |_: &_| drop((!ids.is_empty()).then(|| Command::new("scancel").args(&ids).output()));
        job.id = Some(sbatch(job, ids.last().map(String::as_str)).inspect_err(cancel)?);
        ids.extend(job.id.clone());
    }
    Ok(())
}
