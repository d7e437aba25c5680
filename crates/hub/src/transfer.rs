//! Downloads one file into its blob: resumable, checked, and visible only when whole.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use ring::digest;

use crate::Download;
use crate::cache::cannot_write;
use crate::client::{Client, RemoteFile, Unreachable};

/// Bytes between reports of progress.
const CHUNK_BYTES: usize = 1 << 20;

/// Writes `remote` to `blob`, going on from where an earlier attempt stopped. The caller holds the blob's lock.
pub fn download(client: &Client, remote: &RemoteFile, blob: &Path, on_progress: &dyn Fn(Download)) -> Result<()> {
    let path = blob.with_added_extension("incomplete");
    let unwritable = || cannot_write(&path);
    let mut partial = File::options().read(true).append(true).create(true).open(&path).with_context(unwritable)?;
    let mut done = partial.metadata()?.len();
    let report = |done| on_progress(Download { file: remote.name.clone(), done, total: remote.size });

    if done < remote.size {
        let mut body;
        (done, body) = client.read(remote, done)?;
        partial.set_len(done).with_context(unwritable)?;
        let mut chunk = Vec::with_capacity(CHUNK_BYTES);
        while done < remote.size {
            report(done);
            chunk.clear();
            // What arrived before a failure is kept for the next attempt.
            let outcome = body.by_ref().take(CHUNK_BYTES as u64).read_to_end(&mut chunk);
            partial.write_all(&chunk).with_context(unwritable)?;
            done += chunk.len() as u64;
            if outcome.context(Unreachable)? == 0 {
                return Err(anyhow!("it ended after {done} of {} bytes", remote.size).context(Unreachable));
            }
        }
    }

    let etag_is_sha256 = remote.etag.len() == 64;
    if done != remote.size || (etag_is_sha256 && !sha256(&mut partial)?.eq_ignore_ascii_case(&remote.etag)) {
        fs::remove_file(&path).with_context(unwritable)?;
        bail!("what arrived does not match the Hub's size and checksum, and was discarded; run again");
    }
    partial.sync_all().and_then(|()| fs::rename(&path, blob)).with_context(unwritable)?;
    report(done);
    Ok(())
}

fn sha256(file: &mut File) -> io::Result<String> {
    file.rewind()?;
    let mut reader = BufReader::with_capacity(CHUNK_BYTES, file);
    let mut hasher = digest::Context::new(&digest::SHA256);
    while !reader.fill_buf()?.is_empty() {
        hasher.update(reader.buffer());
        reader.consume(reader.buffer().len());
    }
    Ok(hasher.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
}
