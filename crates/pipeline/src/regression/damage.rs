//! What each part of the candidate costs on its own: it is swapped into the source, which runs on from there.

use anyhow::Result;
use latentq_compute::Device;
use latentq_model::{Model, Resident, Run, Stream};

use super::exam::Exam;
use super::trace::parts;
use crate::Events;
use crate::forward::compare::{diverge, mean_kl};
use crate::forward::pass::{run_stage, stream_capacity};

/// The multiplications to spend, and the bounds on the tokens that they buy.
const WORK: usize = 3_000_000_000_000;
const TOKENS: [usize; 2] = [256, 2048];

fn differ(device: &Device, [first, second]: [&Stream; 2]) -> Result<bool> {
    let mut difference = device.copy(first.hidden())?;
    device.add(difference.view_mut(), -1.0, second.hidden())?;
    Ok(device.energy(difference.view())? != 0.0)
}

/// The KL of each part on some sequences. The two models must be built alike.
fn swap_each(models: [&Model; 2], device: &Device, mut clean: Stream, events: Events) -> Result<Vec<f64>> {
    let ([source, candidate], parts, resident) = (models, parts(models[0]), Resident::default());
    // A part that changes nothing has no stream of its own.
    let mut swapped = Vec::<Option<Stream>>::new();
    for part in &parts {
        let mut stream = clean.fork(device)?;
        for stage in part.clone() {
            run_stage(Run::new(candidate, device, &resident), stage, [&mut stream])?;
            run_stage(Run::new(source, device, &resident), stage, swapped.iter_mut().flatten().chain([&mut clean]))?;
            events.advance(1);
        }
        // The last part also has the head's weights, which no hidden state shows.
        swapped.push((part.end == source.stages() || differ(device, [&stream, &clean])?).then_some(stream));
    }
    let run = |part: usize| Run::new(if part + 1 == parts.len() { candidate } else { source }, device, &resident);
    let others = swapped.iter().enumerate().filter_map(|(part, stream)| Some((run(part), stream.as_ref()?)));
    let mut found = diverge((run(0), &clean), &others.collect::<Vec<_>>())?.into_iter();
    Ok(swapped.iter().map(|stream| stream.as_ref().and_then(|_| found.next()).map_or(0.0, |at| mean_kl(&at))).collect())
}

/// The KL of each part.
pub fn measure(models: [&Model; 2], device: &Device, exam: &Exam, events: Events) -> Result<Vec<f64>> {
    let (source, count) = (models[0], parts(models[0]).len());
    // On average, a swapped stream runs through half of the model.
    let (tokens, length) = exam.sample((WORK / (source.active_weights() * count / 2)).clamp(TOKENS[0], TOKENS[1]));
    let waves = tokens.chunks((stream_capacity(source, device) / (count + 1) / length).max(1) * length);
    events.start("Swapping in each layer", waves.len() * source.stages());
    let mut totals = vec![0.0; count];
    for wave in waves {
        let kls = swap_each(models, device, Stream::new(wave, length), events)?;
        totals.iter_mut().zip(kls).for_each(|(total, kl)| *total += kl * wave.len() as f64 / tokens.len() as f64);
    }
    Ok(totals)
}
