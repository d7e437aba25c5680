//! Mapped files. The pages that were read count as the process's memory until they are released.

use std::fs::{File, Metadata};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};

use anyhow::{Context, Result, ensure};
use memmap2::Mmap;

static OPEN: Mutex<Vec<Weak<Mapped>>> = Mutex::new(Vec::new());

struct Mapped {
    map: Mmap,
    path: PathBuf,
    stamp: String,
}

/// A whole file, read-only. Clones share it.
#[derive(Clone)]
pub(crate) struct Mapping(Arc<Mapped>);

impl AsRef<[u8]> for Mapping {
    fn as_ref(&self) -> &[u8] {
        &self.0.map
    }
}

/// What any write to a file changes. Tools can put the time of modification back, but not Unix's time of change.
fn stamp_of(metadata: &Metadata) -> String {
    #[cfg(unix)]
    let time = {
        use std::os::unix::fs::MetadataExt;
        (metadata.mtime(), metadata.ctime(), metadata.ctime_nsec())
    };
    #[cfg(not(unix))]
    let time = metadata.modified().ok();
    format!("{} {time:?}", metadata.len())
}

impl Mapping {
    pub fn open(path: &Path) -> Result<Self> {
        let cannot_open = || format!("cannot open {}; download it again", path.display());
        // Before opening, which would wait for ever on a pipe.
        ensure!(path.metadata().with_context(cannot_open)?.is_file(), "{} is not a regular file", path.display());
        let file = File::open(path).with_context(cannot_open)?;
        let stamp = stamp_of(&file.metadata()?);
        // SAFETY: no reader relies on the contents for memory safety, and jobs check the stamp before they publish.
        let map = unsafe { Mmap::map(&file) }.with_context(|| format!("cannot map {}", path.display()))?;
        let (mapped, mut open) = (Arc::new(Mapped { map, path: path.into(), stamp }), OPEN.lock().expect("no panic"));
        open.retain(|other| other.strong_count() > 0);
        open.push(Arc::downgrade(&mapped));
        Ok(Self(mapped))
    }

    /// The file's size and times when it was mapped.
    pub fn stamp(&self) -> &str {
        &self.0.stamp
    }

    pub fn check_unchanged(&self) -> Result<()> {
        let Mapped { path, stamp, .. } = &*self.0;
        let is_unchanged = path.metadata().is_ok_and(|metadata| stamp_of(&metadata) == *stamp);
        ensure!(is_unchanged, "{} changed while it was being read; run again once it is complete", path.display());
        Ok(())
    }

    pub fn release_pages(&self) {
        // SAFETY: the map is shared and read-only, so dropped pages come back with the same contents.
        #[cfg(unix)]
        drop(unsafe { self.0.map.unchecked_advise(memmap2::UncheckedAdvice::DontNeed) });
    }
}

/// Releases the pages of every open checkpoint. They stay in the system's cache, and come back when they are read.
pub fn release_all_pages() {
    let open: Vec<_> = OPEN.lock().expect("no panic while locked").iter().filter_map(Weak::upgrade).collect();
    open.into_iter().for_each(|mapped| Mapping(mapped).release_pages());
}
