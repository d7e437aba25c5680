//! Each device's operations against plain loops in `f64`.
//!
//! The harness is our own so that, with no GPU, its tests are reported as skipped and not as passed.

mod checks;

use latentq_compute::{Device, DeviceChoice, Precision};
use libtest_mimic::{Arguments, Trial};

fn main() {
    let mut trials = Vec::new();
    for (device_name, choice) in [("cpu", DeviceChoice::Cpu), ("gpu", DeviceChoice::Cuda(0))] {
        let device = Device::open(choice, Precision::Exact).ok();
        for (precision_name, precision) in [("exact", Precision::Exact), ("fast", Precision::Fast)] {
            for &(name, check) in checks::ALL {
                let device = device.as_ref().map(|device| device.at(precision));
                let skipped = device.is_none();
                let run = move || Ok(check(&checks::Bench { device: device.ok_or("there is no GPU")?, precision })?);
                trials.push(
                    Trial::test(format!("{device_name}::{precision_name}::{name}"), run).with_ignored_flag(skipped),
                );
            }
        }
    }
    let can_compile = latentq_compute::can_compile_kernels();
    for (name, capability) in [("ampere", 80), ("hopper", 90), ("blackwell", 100), ("blackwell_workstation", 120)] {
        let compile = move || Ok(checks::kernels_compile(capability)?);
        trials.push(Trial::test(format!("kernels_compile_for_{name}"), compile).with_ignored_flag(!can_compile));
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}
