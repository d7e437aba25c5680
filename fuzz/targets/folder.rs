//! Safetensors headers, `config.json`, the dialects of quantized modules, and each family's reading of both.

#![no_main]

use latentq_fuzz::{FILLER, MAX_DATA, exercise, parts, tensor_line, write};
use serde_json::{Map, json};

/// A sound file with the listed tensors, since a changed size would otherwise never get past the offsets.
fn safetensors(listing: &str) -> Option<Vec<u8>> {
    let (mut header, mut end) = (Map::new(), 0);
    for (name, dtype, shape) in listing.lines().filter_map(tensor_line) {
        let width = [("64", 8), ("32", 4), ("16", 2)].into_iter().find(|(bits, _)| dtype.ends_with(bits));
        let width = width.map_or(1usize, |(_, bytes)| bytes);
        let bytes = shape.iter().try_fold(width, |bytes, &size| bytes.checked_mul(size))?;
        end = bytes.checked_add(end).filter(|&end| end <= MAX_DATA)?;
        header.insert(name.into(), json!({"dtype": dtype, "shape": shape, "data_offsets": [end - bytes, end]}));
    }
    let header = serde_json::to_vec(&header).ok()?;
    Some([&(header.len() as u64).to_le_bytes()[..], &header, &vec![FILLER; end]].concat())
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let described = parts(input).and_then(|[config, listing]| Some((config, safetensors(listing)?)));
    let (config, weights) = described.unwrap_or_else(|| ("{}", input.into()));
    write("model.safetensors", weights);
    let _ = exercise(write("config.json", config).parent().unwrap());
});
