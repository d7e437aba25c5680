//! Means, and how sure they are.

use distrs::StudentsT;

/// The mean, which is NaN if there are no values.
pub fn mean(values: impl IntoIterator<Item = f64>) -> f64 {
    let (sum, count) = values.into_iter().fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    sum / count
}

/// Half the width of the mean's 95% confidence interval, by Student's t. It takes two values.
pub(crate) fn margin(values: &[f64]) -> Option<f64> {
    let (centre, freedom) = (mean(values.iter().copied()), values.len() as f64 - 1.0);
    let variance = mean(values.iter().map(|value| (value - centre).powi(2)));
    (values.len() > 1).then(|| StudentsT::ppf(0.975, freedom) * (variance / freedom).sqrt())
}

/// The 95% confidence interval of the mean of values that cannot be negative.
pub fn mean_interval(values: &[f64]) -> Option<[f64; 2]> {
    let centre = mean(values.iter().copied());
    margin(values).map(|margin| [(centre - margin).max(0.0), centre + margin])
}

/// The value that `share` of the ascending `values` lie under, interpolated between neighbours.
pub fn quantile(values: &[f64], share: f64) -> f64 {
    let place = share * (values.len() - 1) as f64;
    let (below, above) = (values[place.floor() as usize], values[place.ceil() as usize]);
    below + (above - below) * place.fract()
}

/// The largest value, or NaN if any is NaN or there is none.
pub(crate) fn largest(values: impl IntoIterator<Item = f64>) -> f64 {
    values.into_iter().reduce(|a, b| if a.is_nan() || a > b { a } else { b }).unwrap_or(f64::NAN)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_interval_matches_a_table_of_students_t() {
        // The mean is 6, its standard error is √0.5, and t is 2.776445 with four degrees of freedom.
        let [low, high] = mean_interval(&[4.0, 5.0, 6.0, 7.0, 8.0]).unwrap();
        assert!((low - 4.036757).abs() < 1e-4 && (high - 7.963243).abs() < 1e-4, "{low} to {high}");
        assert_eq!(mean_interval(&[1.0]), None);
    }

    #[test]
    fn quantiles_interpolate() {
        assert_eq!([0.0, 0.5, 0.75, 1.0].map(|share| quantile(&[1.0, 2.0, 4.0, 8.0], share)), [1.0, 3.0, 5.0, 8.0]);
    }

    #[test]
    fn nan_is_never_hidden() {
        assert!([vec![], vec![f64::NAN, 1.0], vec![1.0, f64::NAN]].into_iter().all(|values| largest(values).is_nan()));
    }
}
