//! Many batches of text on their way through a model, kept between stages on the device or on the disk.

use std::mem::replace;
use std::ops::Range;
use std::path::Path;

use anyhow::Result;
use latentq_compute::{Device, Tensor, View};
use latentq_model::{Run, Stream};

use super::spill::Spill;

pub struct Streams<'a> {
    batches: Vec<Stream>,
    /// If they spill: a file for each of the tensors that a stream holds, with the rows of all batches.
    files: Vec<Spill>,
    spill_folder: Option<&'a Path>,
}

fn hidden(stream: &mut Stream) -> &mut Tensor {
    stream.tensors_mut().next().expect("the hidden state comes first")
}

fn placeholder(device: &Device) -> Result<Tensor> {
    device.zeros([1; 3])
}

/// Takes batches through a stage as one. The stage must not mix tokens, and may change only the hidden state.
fn advance_joined(run: Run, stage: usize, batches: &mut [Stream]) -> Result<()> {
    let (device, tokens) = (run.device, batches.iter().flat_map(|batch| batch.tokens.clone()).collect::<Vec<_>>());
    let widths: Vec<_> = batches[0].tensors_mut().map(|tensor| tensor.width()).collect();
    let mut joined = widths.iter().map(|&width| device.blank([1, tokens.len(), width])).collect::<Result<Vec<_>>>()?;
    let spans = spans(batches);
    for (batch, rows) in batches.iter_mut().zip(&spans) {
        for (whole, part) in joined.iter_mut().zip(batch.tensors_mut()) {
            device.assign(whole.view_mut().rows(rows.clone()), part.view())?;
        }
    }
    let mut exchange =
        |first: &mut Stream| first.tensors_mut().zip(&mut joined).for_each(|(a, b)| std::mem::swap(a, b));
    let own_tokens = replace(&mut batches[0].tokens, tokens);
    exchange(&mut batches[0]);
    run.advance(stage, &mut batches[0])?;
    exchange(&mut batches[0]);
    batches[0].tokens = own_tokens;
    let mut parts = batches.iter_mut().zip(spans);
    parts.try_for_each(|(batch, rows)| device.assign(hidden(batch).view_mut(), joined[0].view().rows(rows)))
}

/// Where each batch is among the tokens of all.
fn spans(batches: &[Stream]) -> Vec<Range<usize>> {
    batches.iter().scan(0, |end, batch| Some(replace(end, *end + batch.tokens.len())..*end)).collect()
}

impl<'a> Streams<'a> {
    pub fn new(batches: Vec<Stream>, spill_folder: Option<&'a Path>) -> Self {
        Self { batches, files: Vec::new(), spill_folder }
    }

    pub fn tokens(&self) -> impl Iterator<Item = u32> {
        self.batches.iter().flat_map(|batch| batch.tokens.iter().copied())
    }

    /// Runs the next stage on `together` batches at a time, and shows `then` what it left of each.
    pub fn advance(
        &mut self,
        run: Run,
        stage: usize,
        together: usize,
        mut then: impl FnMut(View) -> Result<()>,
    ) -> Result<()> {
        let (device, spans, mut rewritten) = (run.device, spans(&self.batches), Vec::new());
        for (group, spans) in self.batches.chunks_mut(together).zip(spans.chunks(together)) {
            for (batch, rows) in group.iter_mut().zip(spans) {
                for (tensor, file) in batch.tensors_mut().zip(&self.files) {
                    *tensor = file.read(device, std::slice::from_ref(rows))?;
                }
            }
            match group {
                [batch] => run.advance(stage, batch)?,
                _ => advance_joined(run, stage, group)?,
            }
            for (batch, rows) in group.iter_mut().zip(spans) {
                then(batch.hidden())?;
                let (Some(folder), files) = (self.spill_folder, &mut self.files) else { continue };
                // Only the hidden state changes, unless the stage has added a tensor or dropped some.
                let widths: Vec<_> = batch.tensors_mut().map(|tensor| tensor.width()).collect();
                if widths.len() != files.len() && rewritten.is_empty() {
                    rewritten = widths.into_iter().map(|width| Spill::new(folder, width)).collect::<Result<_>>()?;
                }
                let changed = if rewritten.is_empty() { &mut files[..1] } else { &mut rewritten[..] };
                for (at, tensor) in batch.tensors_mut().enumerate() {
                    let tensor = replace(tensor, placeholder(device)?);
                    changed.get_mut(at).map_or(Ok(()), |file| file.write(device, rows.start, tensor.view()))?;
                }
            }
        }
        if !rewritten.is_empty() {
            self.files = rewritten;
        }
        Ok(())
    }
}

/// Keeps the hidden states of equally long streams on the disk while they wait for their turn, if that is wanted.
pub struct Shelf(Option<Spill>);

impl Shelf {
    pub fn new(width: usize, spill_folder: Option<&Path>) -> Result<Self> {
        spill_folder.map(|folder| Spill::new(folder, width)).transpose().map(Self)
    }

    pub fn put(&mut self, device: &Device, place: usize, stream: &mut Stream) -> Result<()> {
        let (Some(file), tokens) = (&mut self.0, stream.tokens.len()) else { return Ok(()) };
        file.write(device, place * tokens, replace(hidden(stream), placeholder(device)?).view())
    }

    pub fn take(&self, device: &Device, place: usize, stream: &mut Stream) -> Result<()> {
        let (Some(file), tokens) = (&self.0, stream.tokens.len()) else { return Ok(()) };
        file.read(device, std::slice::from_ref(&(place * tokens..(place + 1) * tokens)))
            .map(|rows| *hidden(stream) = rows)
    }
}

#[cfg(test)]
mod tests {
    use latentq_compute::Precision;
    use latentq_model::{Block, Model, Resident};

    use super::*;

    /// The hidden state after every stage.
    fn states(model: &Model, spills: bool, together: usize) -> Result<Vec<f32>> {
        let (device, tokens) = (Device::cpu(Precision::Exact), (0..80).map(|at| at * 7 % 200).collect::<Vec<_>>());
        let folder = spills.then(std::env::temp_dir);
        let (mut streams, mut states) = (
            Streams::new(tokens.chunks(24).map(|tokens| Stream::new(tokens, 8)).collect(), folder.as_deref()),
            Vec::new(),
        );
        for stage in 0..model.stages() {
            let has_experts = model.sublayer(stage).is_some_and(|sublayer| matches!(sublayer.block, Block::Moe(_)));
            let (resident, together) = (Resident::default(), if has_experts { together } else { 1 });
            streams.advance(Run::new(model, &device, &resident), stage, together, |hidden| {
                device.download(hidden).map(|values| states.extend(values))
            })?;
        }
        Ok(states)
    }

    #[test]
    fn spilling_changes_nothing_and_joining_only_the_rounding() -> Result<()> {
        for name in ["k3-nano", "families/value-residual"] {
            let model = Model::open(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(name))?;
            let (plain, joined) = (states(&model, false, 1)?, states(&model, false, 3)?);
            assert!(states(&model, true, 1)? == plain && states(&model, true, 3)? == joined, "{name}");
            let is_close = |(a, b): (&f32, &f32)| (a - b).abs() <= 1e-4 * (1.0 + a.abs());
            assert!(plain.len() == joined.len() && plain.iter().zip(&joined).all(is_close), "{name}");
        }
        Ok(())
    }
}
