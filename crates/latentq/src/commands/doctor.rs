use anyhow::{Result, ensure};
use latentq_compute::{Device, DeviceChoice, Precision, Product, gpu_count, gpu_requirements, kernel_cache};
use latentq_pipeline::Bytes;
use serde::Serialize;
use serde_json::json;

use super::{Printout, table};

/// Show which devices work, and what is missing for the others
#[derive(clap::Args)]
#[command(after_help = "Example: latentq doctor")]
pub struct Arguments {}

#[derive(Serialize)]
struct Finding {
    name: String,
    ok: bool,
    /// What was found, or else the remedy.
    detail: String,
}

impl Finding {
    fn of(name: impl Into<String>, result: Result<String>) -> Self {
        Self { name: name.into(), ok: result.is_ok(), detail: result.unwrap_or_else(|error| format!("{error:#}")) }
    }
}

/// Opens a device, and has it run a product and one of our own kernels.
fn try_device(choice: DeviceChoice) -> Result<String> {
    let device = Device::open(choice, Precision::Fast)?;
    let x = device.upload([1, 2, 2], &[1.0, 2.0, 3.0, 4.0])?;
    let energy = device.energy(device.product(x.view(), x.view(), Product::ASSIGN)?.view())?;
    ensure!(
        energy == [7.0f64, 10.0, 15.0, 22.0].iter().map(|x| x * x).sum::<f64>(),
        "it multiplies wrongly; do not use it"
    );
    let free = device.is_gpu().then(|| format!(", {} free", Bytes(device.working_memory())));
    Ok(device.describe() + &free.unwrap_or_default())
}

pub fn run(_: &Arguments) -> Result<Printout> {
    let mut findings = vec![Finding::of("CPU", try_device(DeviceChoice::Cpu))];
    findings.extend(gpu_requirements().map(|needed| Finding {
        name: needed.name.into(),
        ok: needed.found,
        detail: if needed.found { String::new() } else { format!("only a GPU needs it: {}", needed.remedy) },
    }));
    let gpus =
        Vec::from_iter((0..gpu_count()).map(|at| Finding::of(format!("GPU {at}"), try_device(DeviceChoice::Cuda(at)))));
    let chosen = if gpus.first().is_some_and(|first| first.ok) { "cuda:0" } else { "cpu" };
    findings.extend(gpus);
    let kernels =
        kernel_cache().ok_or_else(|| anyhow::anyhow!("kernels are compiled on every run; set XDG_CACHE_HOME"));
    findings.push(Finding::of("Kernel cache", kernels.map(|folder| folder.display().to_string())));
    findings.push(Finding::of("Hub", latentq_hub::describe_settings()));

    let rows =
        findings.iter().map(|one| vec![one.name.clone(), if one.ok { "yes" } else { "no" }.into(), one.detail.clone()]);
    let text = format!("{}\n\n--device auto takes {chosen}.", table(&["Part", "Works", ""], rows));
    Printout::new(&json!({"version": env!("CARGO_PKG_VERSION"), "device": chosen, "findings": findings}), text)
}
