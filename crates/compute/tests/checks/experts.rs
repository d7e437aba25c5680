use anyhow::{Result, ensure};
use latentq_codec::ggml::BlockType;
use latentq_codec::{Element, Layout, Scalar, Stored};
use latentq_compute::{InputRows, Lender, Selection};

use super::{Bench, dot, noise};

/// The type of the elements, of the scales or plain weights, and the block, where zero is a whole row.
type Kind = (Option<Element>, Scalar, usize);

const NVFP4: Kind = (Some(Element::E2m1), Scalar::E4m3, 16);
const BF16: Kind = (None, Scalar::Bf16, 0);
const KINDS: [Kind; 12] = [
    NVFP4,
    (Some(Element::E2m1), Scalar::E8m0, 32),
    (Some(Element::Int4), Scalar::Bf16, 32),
    (Some(Element::Int4), Scalar::F16, 128),
    (Some(Element::Int4), Scalar::F32, 0),
    (Some(Element::Int8), Scalar::Bf16, 32),
    (Some(Element::Int8), Scalar::F32, 2),
    (Some(Element::E4m3), Scalar::Bf16, 0),
    (Some(Element::E4m3), Scalar::F32, 128),
    BF16,
    (None, Scalar::F16, 0),
    (None, Scalar::F32, 0),
];

/// Seeded weights that use every code.
struct Piece {
    layout: Option<Layout>,
    scalar: Scalar,
    codes: Vec<u8>,
    scalars: Vec<u8>,
    divisor: f32,
}

impl Piece {
    fn new((element, scalar, block): Kind, [rows, columns]: [usize; 2], seed: u64) -> Self {
        let block = if block > 0 && columns.is_multiple_of(block) { block } else { columns };
        let layout = element.map(|element| Layout { element, scale: scalar, block, columns });
        let byte = |value: f32| {
            Some(((value + 1.0) * 128.0) as u8).filter(|byte| byte & 0x7f != 0x7f || element != Some(Element::E4m3))
        };
        let codes = noise(layout.map_or(0, |layout| rows * layout.code_bytes()), seed).into_iter();
        let scalars = match layout {
            Some(_) => noise(rows * columns / block, seed + 1).iter().map(|value| (3.0 * value).exp2()).collect(),
            None => noise(rows * columns, seed),
        };
        let divisor = if scalar == Scalar::E4m3 { 1.7 + seed as f32 % 3.0 } else { 1.0 };
        Self {
            layout,
            scalar,
            codes: codes.map(|value| byte(value).unwrap_or(1)).collect(),
            scalars: scalar.encode(&scalars),
            divisor,
        }
    }
}

impl Lender for Piece {
    fn stored(&self) -> Stored<'_> {
        let packed =
            |layout| Stored::Packed { layout, codes: &self.codes, scales: &self.scalars, divisor: self.divisor };
        self.layout.map_or(Stored::Plain(self.scalar, &self.scalars), packed)
    }
}

/// The pieces to hold, and the weights that the codec reads from them.
fn lend(pieces: impl Iterator<Item = Piece>) -> (Vec<Box<dyn Lender>>, Vec<f32>) {
    let pieces: Vec<_> = pieces.map(|piece| Box::new(piece) as Box<dyn Lender>).collect();
    let values = pieces.iter().flat_map(|piece| piece.stored().to_vec()).collect();
    (pieces, values)
}

pub fn held_weights(bench: &Bench) -> Result<()> {
    let device = bench.device.narrowing(true);
    for kinds in KINDS.map(|kind| [kind; 2]).into_iter().chain([[NVFP4, BF16]]) {
        for (parts, columns) in [([3, 18], 96), ([150, 17], 384), ([16, 16], 4352)] {
            let outputs = parts[0] + parts[1];
            let (pieces, values) = lend((0..2).map(|at| Piece::new(kinds[at], [parts[at], columns], 10 * at as u64)));
            let weights = device.hold([1, outputs, columns], pieces)?;
            for rows in [1, 3, 8, 13, 33, 70] {
                let (x, inputs) = bench.random([1, rows, columns], 1)?;
                let expected: Vec<_> =
                    inputs.chunks(columns).flat_map(|row| values.chunks(columns).map(|own| dot(own, row))).collect();
                let (found, what) = (
                    device.project(x.view(), &weights, None)?,
                    format!("{rows} rows by {columns} columns of {kinds:?}"),
                );
                bench.expect(&what, found.view(), &expected, bench.product_tolerance())?;
            }
        }
        let (pieces, values) = lend([Piece::new(kinds[0], [9, 96], 2)].into_iter());
        let found = device.look_up(&device.hold([1, 9, 96], pieces)?, &[8, 0, 8], 3.0)?;
        let expected: Vec<_> =
            [8, 0, 8].iter().flat_map(|row| &values[row * 96..][..96]).map(|&value| 3.0 * f64::from(value)).collect();
        // A GPU decodes blocks that its kernels cannot read, into the type of its products.
        let tolerance = if kinds[0].2 == 2 { bench.product_tolerance() } else { 1e-6 };
        bench.expect(&format!("rows of {:?}", kinds[0]), found.view(), &expected, tolerance)?;
    }
    Ok(())
}

pub fn held_spans(bench: &Bench) -> Result<()> {
    let (device, [outputs, columns]) = (bench.device.narrowing(true), [21, 512]);
    for kind in [BlockType::Q4_K, BlockType::Q6_K, BlockType::Iq4_Nl, BlockType::Iq4_Xs] {
        // With one bit of every byte clear, any two bytes are a small F16.
        let codes =
            noise(kind.bytes(outputs * columns), 5).iter().map(|value| ((value + 1.0) * 128.0) as u8 & 0xbf).collect();
        let piece = Piece {
            layout: Some(Layout::of_spans(kind, columns)),
            scalar: Scalar::F16,
            codes,
            scalars: Vec::new(),
            divisor: 1.0,
        };
        let (pieces, values) = lend([piece].into_iter());
        let weights = device.hold([1, outputs, columns], pieces)?;
        for rows in [1, 9, 70] {
            let (x, inputs) = bench.random([1, rows, columns], 1)?;
            let expected: Vec<_> =
                inputs.chunks(columns).flat_map(|row| values.chunks(columns).map(|own| dot(own, row))).collect();
            bench.expect(
                &format!("{rows} rows of {kind}"),
                device.project(x.view(), &weights, None)?.view(),
                &expected,
                bench.product_tolerance(),
            )?;
        }
    }
    Ok(())
}

/// Two projections in a row and the weighted sum, for a run that leaves some experts out.
pub fn routed_experts(bench: &Bench) -> Result<()> {
    let (device, experts, run, width) = (bench.device.narrowing(true), 9, 2..8, 256);
    let rule = Selection { softmax: true, renormalize: true, per_token: 3, groups: 1, kept_groups: 1, scale: 1.0 };
    for (kind, is_held) in [(NVFP4, true), (BF16, true), (BF16, false)] {
        let (pieces, values) = lend(run.clone().map(|expert| Piece::new(kind, [width; 2], 10 * expert as u64)));
        let shape = [run.len(), width, width];
        let weights =
            if is_held { device.hold(shape, pieces) } else { device.prepare(device.upload(shape, &values)?) }?;
        for tokens in [2, 50, 680, 750] {
            let ((x, inputs), (logits, _)) =
                (bench.random([1, tokens, width], 3)?, bench.random([1, tokens, experts], 4)?);
            let routing = device.route(logits.view(), None, rule)?;
            let (routes, dispatch) =
                (device.routes(&routing)?, device.dispatch(&routing, run.clone())?.expect("some are in the run"));
            let once = device.project_routed(x.view(), InputRows::Tokens, &weights, &dispatch)?;
            let twice = device.project_routed(once.view(), InputRows::Dispatched, &weights, &dispatch)?;

            let (placement, mut expected) = (device.placement(&dispatch)?, vec![0.0; tokens * width]);
            let placed: std::collections::HashSet<_> =
                placement.tokens.iter().map(|&token| token as usize).zip(placement.matrices).collect();
            for (route, expert) in routes
                .experts
                .iter()
                .map(|&expert| expert as usize)
                .enumerate()
                .filter(|(_, expert)| run.contains(expert))
            {
                let (token, matrix) = (route / rule.per_token, expert - run.start);
                ensure!(placed.contains(&(token, matrix)), "route {route} has no row");
                let through = |x: &[f32]| {
                    Vec::from_iter(values.chunks(width).skip(matrix * width).take(width).map(|row| dot(row, x) as f32))
                };
                let results = through(&through(&inputs[token * width..][..width]));
                expected[token * width..]
                    .iter_mut()
                    .zip(results)
                    .for_each(|(sum, result)| *sum += f64::from(result * routes.weights[route]));
            }
            let found = device.combine(twice.view(), &dispatch)?;
            bench.expect(
                &format!("{tokens} tokens through {kind:?}"),
                found.view(),
                &expected,
                bench.product_tolerance(),
            )?;
        }
    }
    Ok(())
}
