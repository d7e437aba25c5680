use anyhow::{Result, ensure};
use latentq_compute::{Activation, Function, Reduction, Selection};

use super::{Bench, dot, noise};

type Plain = fn(f64) -> f64;

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

fn log_softmax(row: &[f32]) -> Vec<f64> {
    let total: f64 = row.iter().map(|&logit| f64::from(logit).exp()).sum();
    row.iter().map(|&logit| f64::from(logit) - total.ln()).collect()
}

pub fn elementwise(bench: &Bench) -> Result<()> {
    let (device, width) = (&bench.device, 38);
    for range in [1e-3, 4.0, 200.0] {
        let values: Vec<_> = noise(5 * 7 * width, 1).into_iter().map(|value| value * range).collect();
        let x = device.upload([5, 7, width], &values)?;
        let functions: [(Function, Plain); 4] = [
            (Function::Sigmoid(-5.0), |x| -5.0 * sigmoid(x)),
            (Function::Silu, |x| x * sigmoid(x)),
            (Function::Tanh, f64::tanh),
            (Function::Softplus(0.1, 50.0), |x| x.exp().ln_1p().clamp(0.1, 50.0)),
        ];
        for (function, plain) in functions {
            let expected: Vec<_> = values.iter().map(|&x| plain(x.into())).collect();
            bench.expect(&format!("{function:?}"), device.apply(function, x.view())?.view(), &expected, 1e-6)?;
        }
        let situ = |gate: f64, up: f64| 4.0 * (gate / 4.0).tanh() * sigmoid(gate) * 25.0 * (up / 25.0).tanh();
        let expected: Vec<_> = values
            .chunks(width)
            .flat_map(|row| (0..width / 2).map(|at| situ(row[at].into(), row[at + width / 2].into())))
            .collect();
        bench.expect(
            "SiTU",
            device.activate(x.view(), Activation::Situ { gate_cap: 4.0, up_cap: Some(25.0) })?.view(),
            &expected,
            1e-6,
        )?;

        let largest: Vec<_> =
            values.chunks(width).map(|row| row.iter().fold(0.0, |top: f32, value| top.max(value.abs()))).collect();
        ensure!(device.reduce(x.view(), Reduction::Amax)? == largest);
        ensure!((device.energy(x.view().transposed())? / dot(&values, &values) - 1.0).abs() < 1e-5);
    }
    Ok(())
}

pub fn routing(bench: &Bench) -> Result<()> {
    let (tokens, experts) = (40, 90);
    let ((logits, values), (bias, biases)) =
        (bench.random([1, tokens, experts], 2)?, bench.random([1, 1, experts], 3)?);
    for (softmax, groups, kept_groups, per_token) in [(true, 1, 1, 40), (false, 1, 1, 1), (false, 6, 2, 9)] {
        let rule = Selection { softmax, renormalize: !softmax, per_token, groups, kept_groups, scale: 2.5 };
        let routes = bench.device.routes(&bench.device.route(logits.view(), Some(bias.view()), rule)?)?;
        for (token, row) in values.chunks(experts).enumerate() {
            let scores: Vec<_> = if softmax {
                log_softmax(row).into_iter().map(f64::exp).collect()
            } else {
                row.iter().map(|&x| sigmoid(x.into())).collect()
            };
            let rank = |expert: usize| scores[expert] + f64::from(biases[expert]);
            let mut order: Vec<_> = (0..experts).collect();
            order.sort_by(|&a, &b| rank(b).total_cmp(&rank(a)));
            let group_rank = |group| {
                order
                    .iter()
                    .filter(|&&expert| expert * groups / experts == group)
                    .take(2)
                    .map(|&expert| rank(expert))
                    .sum::<f64>()
            };
            let is_kept =
                |group| (0..groups).filter(|&other| group_rank(other) > group_rank(group)).count() < kept_groups;
            let chosen: Vec<_> =
                order.iter().copied().filter(|expert| is_kept(expert * groups / experts)).take(per_token).collect();
            let total = if softmax { 1.0 } else { chosen.iter().map(|&expert| scores[expert]).sum() };
            for (at, expert) in (token * per_token..).zip(chosen) {
                ensure!(routes.experts[at] as usize == expert, "route {at} under {rule:?}");
                ensure!(
                    (f64::from(routes.weights[at]) - 2.5 * scores[expert] / total).abs() < 1e-6,
                    "weight {at} under {rule:?}"
                );
            }
        }
    }
    Ok(())
}

pub fn divergence(bench: &Bench) -> Result<()> {
    let (shape, targets) = ([1, 3, 50_001], [0, 777, 50_000]);
    let first: Vec<_> = noise(3 * shape[2], 4).into_iter().map(|value| 12.0 * value).collect();
    let second: Vec<_> =
        first.iter().zip(noise(first.len(), 5)).map(|(logit, error)| logit + 3.0 + 0.05 * error).collect();
    let sides = [bench.device.upload(shape, &first)?, bench.device.upload(shape, &second)?];
    let found = bench.device.compare([sides[0].view(), sides[1].view()], &targets)?;
    for (row, found) in found.iter().enumerate() {
        let [p, q] = [&first, &second].map(|side| log_softmax(&side[row * shape[2]..][..shape[2]]));
        let kl: f64 = p.iter().zip(&q).map(|(p, q)| p.exp() * (p - q)).sum();
        ensure!((f64::from(found.kl) / kl - 1.0).abs() < 5e-3, "KL {} against {kl}", found.kl);
        for (side, logs) in [p, q].iter().enumerate() {
            ensure!((f64::from(found.log_probability[side]) - logs[targets[row] as usize]).abs() < 1e-5);
            ensure!(logs.iter().all(|log| *log <= logs[found.top[side] as usize]));
        }
    }
    Ok(())
}

pub fn largest(bench: &Bench) -> Result<()> {
    let (width, mut values) = (50_001, noise(4 * 50_001, 6));
    for (at, value) in
        [(50_000, 2.0), (width + 40_000, 2.0), (width + 7, 2.0), (2 * width + 9, f32::NAN), (3 * width, f32::INFINITY)]
    {
        values[at] = value;
    }
    let found = bench.device.find_largest(bench.device.upload([1, 4, width], &values)?.view())?;
    ensure!(found == [Some(50_000), Some(7), None, None], "{found:?}");
    Ok(())
}

/// Every kind of access to a result that may be BF16: whole rows, odd columns, a transposed view and a product.
pub fn narrow_results(bench: &Bench) -> Result<()> {
    let (device, tolerance) = (bench.device.narrowing(true), bench.product_tolerance());
    for width in [37, 40] {
        let ((x, values), mut result) = (bench.random([1, 9, width], 7)?, device.blank_result([1, 9, width])?);
        device.assign(result.view_mut(), x.view())?;
        device.add(result.view_mut().columns(1..width), 1.0, x.view().columns(0..width - 1))?;
        let sum =
            |at: usize| f64::from(values[at]) + if at.is_multiple_of(width) { 0.0 } else { f64::from(values[at - 1]) };
        bench.expect("a sum", result.view(), &Vec::from_iter((0..9 * width).map(sum)), tolerance)?;
        let turned = Vec::from_iter((0..9 * width).map(|at| sum(at % 9 * width + at / 9)));
        bench.expect("its transpose", result.view().transposed(), &turned, tolerance)?;
        let squares = Vec::from_iter((0..9).map(|row| (0..width).map(|at| sum(row * width + at).powi(2)).sum::<f64>()));
        let product = device.product(result.view(), result.view().transposed(), latentq_compute::Product::ASSIGN)?;
        bench.expect("a product", product.view().diagonal(), &squares, tolerance)?;
    }
    Ok(())
}
