//! GGUF headers, and the origins that turn their tensors back into the source's.

#![no_main]

use latentq_checkpoint::digest;
use latentq_fuzz::{FILLER, MAX_DATA, exercise, parts, tensor_line, write};

const ALIGNMENT: usize = 32;
const TEXT: u32 = 8;

fn text(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

/// A file whose checksum is right. Each line of `listing` is `NAME TYPE BYTES SIZE...`.
fn sealed(config: &str, origins: &str, listing: &str) -> Option<Vec<u8>> {
    let (mut records, mut end) = (Vec::new(), 0);
    for (name, kind, numbers) in listing.lines().filter_map(tensor_line) {
        let (&bytes, shape) = numbers.split_first()?;
        let mut record = [text(name), (shape.len() as u32).to_le_bytes().into()].concat();
        record.extend(shape.iter().flat_map(|&size| (size as u64).to_le_bytes()));
        record.extend(kind.parse::<u32>().ok()?.to_le_bytes().into_iter().chain((end as u64).to_le_bytes()));
        records.push(record);
        end = bytes.checked_add(end).filter(|&end| end <= MAX_DATA)?.next_multiple_of(ALIGNMENT);
    }
    let header = |checksum: &str| {
        let keys = [("latentq.file.config.json", config), ("latentq.origins", origins), ("latentq.checksum", checksum)];
        let mut header = [*b"GGUF", 3u32.to_le_bytes()].concat();
        header.extend([records.len(), keys.len()].into_iter().flat_map(|count| (count as u64).to_le_bytes()));
        header
            .extend(keys.iter().flat_map(|(key, value)| [text(key), TEXT.to_le_bytes().into(), text(value)].concat()));
        header.extend(records.concat());
        header.resize(header.len().next_multiple_of(ALIGNMENT), 0);
        header
    };
    Some([header(&digest(&header(&"0".repeat(32)))), vec![FILLER; end]].concat())
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let described = parts(input).and_then(|[config, origins, listing]| sealed(config, origins, listing));
    let _ = exercise(&write("model.gguf", described.as_deref().unwrap_or(input)));
});
