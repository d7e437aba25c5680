//! Sizes, as people write and read them.

use std::fmt;
use std::str::FromStr;

use anyhow::Result;
use serde::{Deserialize, Serialize};

/// A size, written as `900MB`, `4GiB` or a plain number of bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "bytesize::ByteSize")]
pub struct Bytes(pub u64);

impl From<bytesize::ByteSize> for Bytes {
    fn from(size: bytesize::ByteSize) -> Self {
        Self(size.as_u64())
    }
}

impl FromStr for Bytes {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.parse::<bytesize::ByteSize>()
            .map(Self::from)
            .map_err(|_| "expected a size such as 895721520, 900MB or 4GiB".into())
    }
}

impl fmt::Display for Bytes {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(&bytesize::ByteSize(self.0).display().si().to_string())
    }
}
