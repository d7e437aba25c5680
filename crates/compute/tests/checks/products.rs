use anyhow::{Result, ensure};
use latentq_compute::{Cholesky, Gather, Groups, Product};

use super::{Bench, dot};

pub fn products(bench: &Bench) -> Result<()> {
    let device = &bench.device;
    for [count, rows, columns, depth] in [[1, 1, 1, 1], [3, 37, 70, 45], [2, 300, 300, 33], [1, 515, 64, 600]] {
        let ((a, left), (b, right)) =
            (bench.random([count, rows, depth], 1)?, bench.random([count, columns, depth], 2)?);
        let expected = |left: &[f32], right: &[f32], columns: usize, factor: f64| -> Vec<f64> {
            let row = |(line, row): (usize, &[f32])| {
                right[line / rows * columns * depth..]
                    .chunks(depth)
                    .take(columns)
                    .map(|other| factor * dot(row, other))
                    .collect::<Vec<_>>()
            };
            left.chunks(depth).enumerate().flat_map(row).collect()
        };
        let (a_by_column, b_by_column) = (device.copy(a.view().transposed())?, device.copy(b.view().transposed())?);
        for a in [a.view(), a_by_column.view().transposed()] {
            for b in [b.view().transposed(), b_by_column.view()] {
                let mut out = device.product(a, b, Product::ASSIGN)?;
                device.multiply(out.view_mut(), a, b, Product::ADD.scaled(0.5))?;
                bench.expect(
                    "a sum of products",
                    out.view(),
                    &expected(&left, &right, columns, 1.5),
                    bench.product_tolerance(),
                )?;
            }
            let gram = device.product(a, a.transposed(), Product::ASSIGN.symmetric())?;
            bench.expect(
                "a symmetric product",
                gram.view(),
                &expected(&left, &left, rows, 1.0),
                bench.product_tolerance(),
            )?;
        }
        let mut gram = device.zeros([count, rows, rows])?;
        let picks: Vec<_> = (0..count).flat_map(|_| (0..depth as u32).rev()).collect();
        let gather = Gather { rows: Some(&picks), columns: None, factors: Some(&vec![2.0; picks.len()]) };
        device.add_gram(gram.view_mut(), a_by_column.view(), gather)?;
        bench.expect("a Gram matrix", gram.view(), &expected(&left, &left, rows, 4.0), bench.product_tolerance())?;
        let exact = device.product(a.view(), b.view().transposed(), Product::ASSIGN.exact())?;
        bench.expect("an exact product", exact.view(), &expected(&left, &right, columns, 1.0), 1e-5)?;
    }
    Ok(())
}

pub fn grouped_projection(bench: &Bench) -> Result<()> {
    let (device, [tokens, inputs, outputs]) = (&bench.device, [50, 44, 35]);
    let ((x, rows), (weights, matrices)) =
        (bench.random([1, tokens, inputs], 3)?, bench.random([4, outputs, inputs], 4)?);
    let ends = [3, 3, 700, 705].map(|end: usize| end.next_multiple_of(device.group_alignment()));
    let sources: Vec<_> = (0..ends[3]).map(|row| (row * 7 % tokens) as u32).collect();
    let found =
        device.project(x.view(), &device.prepare(weights)?, Some(Groups { ends: &ends, sources: Some(&sources) }))?;
    let mut expected = Vec::new();
    for (row, &source) in sources.iter().enumerate() {
        let matrix = &matrices[ends.partition_point(|&end| end <= row) * outputs * inputs..][..outputs * inputs];
        expected.extend(matrix.chunks(inputs).map(|weights| dot(weights, &rows[source as usize * inputs..])));
    }
    bench.expect("the projection", found.view(), &expected, bench.product_tolerance())
}

pub fn cholesky(bench: &Bench) -> Result<()> {
    let (device, size) = (&bench.device, 150);
    let ((x, _), (right, values)) = (bench.random([3, size, 400], 5)?, bench.random([2, size, 20], 6)?);
    let mut matrices = device.product(x.view(), x.view().transposed(), Product::ASSIGN.exact())?;
    device.assign(
        matrices.view_mut().matrices(2..3).rows(99..100).columns(99..100),
        device.upload([1; 3], &[-1.0])?.view(),
    )?;
    ensure!(Cholesky::new(device, matrices.view())?.failures(device)? == [false, false, true]);

    let (sound, widened) =
        (matrices.view().matrices(0..2), |values: Vec<f32>| values.into_iter().map(f64::from).collect::<Vec<_>>());
    let cholesky = Cholesky::new(device, sound)?;
    let lower = cholesky.lower.view();
    ensure!(device.download(lower.rows(0..1).columns(1..size))?.iter().all(|&value| value == 0.0));
    bench.expect(
        "L · Lᵀ",
        device.product(lower, lower.transposed(), Product::ASSIGN.exact())?.view(),
        &widened(device.download(sound)?),
        1e-5,
    )?;
    let solution = cholesky.solve(device, right.view())?;
    bench.expect(
        "L · solution",
        device.product(lower, solution.view(), Product::ASSIGN.exact())?.view(),
        &widened(values),
        1e-5,
    )
}
