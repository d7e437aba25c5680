use anyhow::Result;
use latentq_compute::{Scan, Tensor};

use super::{Bench, dot, noise};

const SCALE: f32 = 0.9;

/// Queries, keys and values, and what causal attention makes of them.
fn attention_case(
    bench: &Bench,
    [sequences, length, heads, key_heads, width, value_width]: [usize; 6],
) -> Result<([Tensor; 3], Vec<f64>)> {
    let tokens = sequences * length;
    // Values that BF16 holds exactly, since an error in a score grows with the width and is then exponentiated.
    let coarse = |heads: usize, seed| {
        let values: Vec<_> = noise(tokens * heads * width, seed).iter().map(|x| (x * 128.0).round() / 128.0).collect();
        anyhow::Ok((bench.device.upload([tokens, heads, width], &values)?, values))
    };
    let ((queries, q), (keys, k)) = (coarse(heads, 1)?, coarse(key_heads, 2)?);
    let ((values, v), mut expected) = (bench.random([tokens, key_heads, value_width], 3)?, Vec::new());
    for (line, query) in q.chunks(width).enumerate() {
        let (token, key_head) = (line / heads, line % heads / (heads / key_heads));
        let seen: Vec<_> = (token - token % length..=token).map(|earlier| earlier * key_heads + key_head).collect();
        let odds: Vec<_> = seen.iter().map(|at| (f64::from(SCALE) * dot(query, &k[at * width..])).exp()).collect();
        let mixed = |column| {
            seen.iter().zip(&odds).map(|(at, odds)| odds * f64::from(v[at * value_width + column])).sum::<f64>()
        };
        expected.extend((0..value_width).map(|column| mixed(column) / odds.iter().sum::<f64>()));
    }
    Ok(([queries, keys, values], expected))
}

pub fn attention(bench: &Bench) -> Result<()> {
    for sizes in [
        [1, 1, 2, 2, 8, 8],
        [3, 77, 6, 2, 20, 12],
        [1, 700, 2, 1, 64, 64],
        [2, 161, 4, 2, 48, 32],
        [2, 40, 1, 1, 256, 256],
        [2, 330, 2, 2, 192, 128],
    ] {
        let ([queries, keys, values], expected) = attention_case(bench, sizes)?;
        let found = bench.device.attend(queries.view(), keys.view(), values.view(), sizes[1], SCALE)?;
        bench.expect(&format!("attention of {sizes:?}"), found.view(), &expected, bench.product_tolerance())?;
    }
    Ok(())
}

pub fn attention_over_a_past(bench: &Bench) -> Result<()> {
    let (device, length) = (bench.device.narrowing(true), 300);
    for [heads, key_heads, width, value_width] in [[6, 2, 21, 10], [4, 2, 48, 32], [2, 1, 256, 256], [10, 1, 272, 260]]
    {
        let ([queries, keys, values], expected) =
            attention_case(bench, [1, length, heads, key_heads, width, value_width])?;
        let (each, what) = (heads * value_width, format!("{heads} heads of {width}"));
        for past in [1, 131, 298] {
            let found = device.attend(
                queries.view().matrices(past..length),
                keys.view(),
                values.view(),
                length - past,
                SCALE,
            )?;
            bench.expect(
                &format!("{what} after {past}"),
                found.view(),
                &expected[past * each..],
                bench.product_tolerance(),
            )?;
        }
        // A batch in which each sequence is one token longer than the one before.
        for batch in [0..3, 30..34, 260..length] {
            let pasts: Vec<_> =
                batch.clone().map(|last| [&keys, &values].map(|side| side.view().matrices(0..last + 1))).collect();
            let found = device.attend_latest(queries.view().matrices(batch.clone()), &pasts, SCALE)?;
            bench.expect(
                &format!("{what} at {batch:?}"),
                found.view(),
                &expected[batch.start * each..batch.end * each],
                bench.product_tolerance(),
            )?;
        }
    }
    Ok(())
}

pub fn convolution(bench: &Bench) -> Result<()> {
    let (device, [sequences, length, channels]) = (&bench.device, [2, 31, 10]);
    for span in [2, 4, 11] {
        let ((x, inputs), (taps, weights)) =
            (bench.random([sequences, length, channels], 1)?, bench.random([1, span + 1, channels], 2)?);
        let plain = |at: usize| {
            let term =
                |age: usize| f64::from(inputs[at - age * channels] * weights[(span - age) * channels + at % channels]);
            let sum =
                f64::from(weights[at % channels]) + (0..span.min(at / channels % length + 1)).map(term).sum::<f64>();
            sum / (1.0 + (-sum).exp())
        };
        let expected = Vec::from_iter((0..inputs.len()).map(plain));
        bench.expect("a convolution", device.convolve(x.view(), taps.view(), Vec::new())?.view(), &expected, 1e-5)?;
        let (mut pasts, mut joined) = (
            [device.zeros([1, span - 1, channels])?, device.zeros([1, span - 1, channels])?],
            device.blank(x.shape())?,
        );
        for part in [0..1, 1..3, 3..23, 23..24, 24..length] {
            let found = device.convolve(
                x.view().rows(part.clone()),
                taps.view(),
                pasts.iter_mut().map(Tensor::view_mut).collect(),
            )?;
            device.assign(joined.view_mut().rows(part), found.view())?;
        }
        bench.expect("a convolution in parts", joined.view(), &expected, 1e-5)?;
    }
    Ok(())
}

/// From no forgetting at all, through the usual rates, to forgetting everything at each token.
const DECAYS: [fn(f32) -> f32; 5] =
    [|_| 0.0, |x| -1e-4 * x.abs(), |x| -5.0 * x.abs(), |x| if x > 0.8 { -1e4 } else { -1e-3 }, |_| -200.0];

pub fn scans(bench: &Bench) -> Result<()> {
    let small = [1, 2, 15, 16, 17, 77, 1000].map(|length| [2, length, 2, 4, 20, 12]);
    for sizes in small.into_iter().chain([[1, 8192, 1, 1, 16, 8], [1, 70, 1, 2, 128, 150], [3, 1, 1, 2, 128, 150]]) {
        for decay in DECAYS {
            // KDA, Gated DeltaNet and Mamba-2.
            for (per_channel, is_delta) in [(true, true), (false, true), (false, false)] {
                scan(bench, sizes, decay, per_channel, is_delta)?;
            }
        }
    }
    Ok(())
}

fn scan(bench: &Bench, sizes: [usize; 6], decay: fn(f32) -> f32, per_channel: bool, is_delta: bool) -> Result<()> {
    let (device, [sequences, length, key_heads, heads, width, value_width]) = (&bench.device, sizes);
    let (tokens, decays) = (sequences * length, if per_channel { width } else { 1 });
    let unit_length = |row: &[f32]| row.iter().map(|value| value / dot(row, row).sqrt() as f32).collect::<Vec<_>>();
    let k: Vec<_> = noise(tokens * key_heads * width, 1).chunks(width).flat_map(unit_length).collect();
    let g: Vec<_> = noise(tokens * heads * decays, 2).into_iter().map(decay).collect();
    let beta: Vec<_> = noise(tokens * heads, 3).into_iter().map(f32::abs).collect();
    let ((queries, q), (values, v)) =
        (bench.random([tokens, key_heads, width], 4)?, bench.random([tokens, heads, value_width], 5)?);
    let (mut states, start) = bench.random([sequences * heads, width, value_width], 6)?;

    let (mut plain, mut expected): (Vec<_>, _) = (start.into_iter().map(f64::from).collect(), Vec::new());
    for line in 0..tokens * heads {
        let (token, head) = (line / heads, line % heads);
        let state = &mut plain[(token / length * heads + head) * width * value_width..][..width * value_width];
        let at = (token * key_heads + head / (heads / key_heads)) * width;
        let read = |state: &[f64], probe: &[f32], column: usize| {
            (0..width).map(|row| state[row * value_width + column] * f64::from(probe[at + row])).sum::<f64>()
        };
        for (row, values) in state.chunks_mut(value_width).enumerate() {
            let kept = f64::from(g[line * decays + row % decays]).exp();
            values.iter_mut().for_each(|value| *value *= kept);
        }
        for column in 0..value_width {
            let value = f64::from(v[line * value_width + column]);
            let written = if is_delta { f64::from(beta[line]) * (value - read(state, &k, column)) } else { value };
            (0..width).for_each(|row| state[row * value_width + column] += f64::from(k[at + row]) * written);
            expected.push(read(state, &q, column));
        }
    }

    let (keys, log_decay) = (device.upload(queries.shape(), &k)?, device.upload([tokens, heads, decays], &g)?);
    let strength = device.upload([tokens, heads, 1], &beta)?;
    let strength = is_delta.then(|| strength.view());
    let scan = Scan {
        queries: queries.view(),
        keys: keys.view(),
        values: values.view(),
        log_decay: log_decay.view(),
        strength,
        length,
    };
    if length == 1 {
        let own = |sequence: usize| device.copy(states.view().matrices(sequence * heads..(sequence + 1) * heads));
        let mut own = (0..sequences).map(own).collect::<Result<Vec<_>>>()?;
        bench.expect(
            "a step",
            device.step(scan, own.iter_mut().map(Tensor::view_mut).collect())?.view(),
            &expected,
            3e-5,
        )?;
        bench.expect("its state", own[sequences - 1].view(), &plain[plain.len() - own[0].size()..], 3e-5)?;
    }
    let (found, what) = (
        device.scan(scan, &mut states)?,
        format!("{sizes:?}, decay {}, per channel {per_channel}, delta {is_delta}", decay(0.9)),
    );
    bench.expect(&format!("outputs of {what}"), found.view(), &expected, 3.0 * bench.product_tolerance())?;
    bench.expect(&format!("final state of {what}"), states.view(), &plain, 3.0 * bench.product_tolerance())
}
