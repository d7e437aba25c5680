//! What the delta rule and Mamba-2 share: a short convolution, and a learned rate of forgetting.

use anyhow::Result;
use latentq_compute::{Function, Scan, Tensor, Update, View};

use crate::cache::Sequences;
use crate::{Run, Vector};

/// A causal depthwise convolution, then SiLU.
pub struct Convolution {
    /// `[channels, 1, taps]` for consecutive runs of channels.
    pub weights: Vec<Vector>,
    /// A bias for all channels.
    pub bias: Option<Vector>,
}

impl Convolution {
    fn taps(&self) -> usize {
        self.weights[0].tensor.spec.shape[2]
    }

    /// The number of channels.
    pub fn channels(&self) -> usize {
        self.weights.iter().map(|weights| weights.tensor.spec.shape[0]).sum()
    }

    /// The inputs that it must remember from one token to the next.
    pub fn remembered(&self) -> usize {
        self.channels() * (self.taps() - 1)
    }

    pub(crate) fn apply(&self, run: &Run, x: View, sequences: &mut Sequences) -> Result<Tensor> {
        let taps = run.constant(self.weights[0].id, self.taps() + 1, || {
            let by_channel = self.weights.iter().map(Vector::values).collect::<Result<Vec<_>>>()?.concat();
            let mut rows = self.bias.as_ref().map_or_else(|| Ok(vec![0.0; x.width()]), Vector::values)?;
            rows.extend((0..self.taps()).flat_map(|tap| by_channel[tap..].iter().step_by(self.taps())));
            Ok(rows)
        })?;
        let shape = [1, self.taps() - 1, x.width()];
        let pasts = sequences
            .pasts
            .iter_mut()
            .filter(|_| self.taps() > 1)
            .map(|past| Ok(past.inputs(run.device, shape)?.view_mut()))
            .collect::<Result<_>>()?;
        Ok(run.device.convolve(x.sequences(sequences.length), taps.view(), pasts)?.reshaped(x.shape()))
    }
}

/// How fast each head forgets.
pub struct Decay {
    /// `A_log`, with a value for each head and perhaps padding after them.
    pub log_rate: Vector,
    /// `dt_bias`, for each head or each key channel.
    pub bias: Vector,
}

impl Decay {
    /// `[tokens, heads, width]` plus the bias.
    fn biased(&self, run: &Run, x: View) -> Result<Tensor> {
        let mut biased = run.device.copy(x)?;
        run.device.add(biased.view_mut(), 1.0, run.vector(&self.bias, x.shape()[1])?.view())?;
        Ok(biased)
    }

    /// `x` times each head's rate and `sign`.
    pub(crate) fn times_rate(&self, run: &Run, mut x: Tensor, sign: f32) -> Result<Tensor> {
        let heads = x.shape()[1];
        let rates = run.constant(self.log_rate.id, heads, || {
            Ok(self.log_rate.values()?[..heads].iter().map(|log| log.exp()).collect())
        })?;
        run.device.update(x.view_mut(), Update::Multiply, Function::Times(sign), rates.view())?;
        Ok(x)
    }

    /// The time step `softplus(x + bias)`, within bounds.
    pub(crate) fn step(&self, run: &Run, x: View, (low, high): (f32, f32)) -> Result<Tensor> {
        run.device.apply(Function::Softplus(low, high), self.biased(run, x)?.view())
    }

    /// The logarithm of what each token leaves of the state: a sigmoid down to `floor` or, with none, a softplus.
    pub(crate) fn logarithm(&self, run: &Run, x: View, floor: Option<f32>) -> Result<Tensor> {
        match floor {
            Some(floor) => {
                run.device.apply(Function::Sigmoid(floor), self.times_rate(run, self.biased(run, x)?, 1.0)?.view())
            }
            None => self.times_rate(run, self.step(run, x, (0.0, f32::INFINITY))?, -1.0),
        }
    }
}

/// Runs a recurrence from each sequence's state, which starts empty.
pub(super) fn recur(run: &Run, scan: Scan, sequences: &mut Sequences) -> Result<Tensor> {
    run.scan_observer.map_or(Ok(()), |observer| observer(scan))?;
    let (device, [_, key_width, value_width]) = (run.device, scan.state_shape());
    let own = [scan.values.shape()[1], key_width, value_width];
    match &mut sequences.pasts[..] {
        [] => device.scan(scan, &mut device.zeros(scan.state_shape())?),
        [past] if scan.length > 1 => device.scan(scan, past.state(device, own)?),
        pasts => device
            .step(scan, pasts.iter_mut().map(|past| Ok(past.state(device, own)?.view_mut())).collect::<Result<_>>()?),
    }
}
