//! Reads the rows of a Parquet file as records, touching only the columns that hold text.

use std::fs::File;
use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Context, Result, anyhow, ensure};
use parquet::errors::ParquetError;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::reader::RowIter;
use parquet::record::{Field, Row};
use parquet::schema::types::Type;
use serde_json::Value;

use crate::passage::{Passage, RECORD_FIELDS};

/// Rows decoded at a time. The library's 1,024 would be a lot to hold when each is a book.
const BATCH_ROWS: usize = 64;

/// The passages of a Parquet file.
pub fn passages(file: File) -> Result<impl Iterator<Item = Result<Passage>>> {
    let reader = guarded(|| SerializedFileReader::new(file))?;
    let schema = reader.metadata().file_metadata().schema();
    let (wanted, others): (Vec<_>, Vec<_>) =
        schema.get_fields().iter().cloned().partition(|column| RECORD_FIELDS.contains(&column.name()));
    ensure!(
        wanted.iter().any(|column| column.name() != "tools"),
        "no `text`, `messages` or `conversations` among the columns {:?}; rename the one to read",
        others.iter().map(|column| column.name()).collect::<Vec<_>>()
    );
    let projection = Type::group_type_builder(schema.name()).with_fields(wanted).build()?;
    let mut rows = RowIter::from_file_into(Box::new(reader)).project(Some(projection))?.with_batch_size(BATCH_ROWS);
    Ok(std::iter::from_fn(move || guarded(|| rows.next().transpose()).transpose()).zip(1..).map(|(row, number)| {
        let place = format!("row {number}");
        let record = members(&row.with_context(|| place.clone())?).collect();
        Passage::from_record(record, place)
    }))
}

/// The library's row reader panics on some damaged files and unusual column types.
fn guarded<T>(read: impl FnOnce() -> Result<T, ParquetError>) -> Result<T> {
    let result = catch_unwind(AssertUnwindSafe(read)).map_err(|_| anyhow!("the data is damaged or of an unknown type"));
    result
        .and_then(|result| Ok(result?))
        .context("not readable as Parquet; write the file again with snappy, zstd or no compression")
}

fn members(row: &Row) -> impl Iterator<Item = (String, Value)> {
    row.get_column_iter().map(|(name, field)| (name.clone(), to_json(field)))
}

fn to_json(field: &Field) -> Value {
    match field {
        Field::Null => Value::Null,
        Field::Str(text) => text.as_str().into(),
        // A column has one shape for all its rows, so a key that only some messages have is null in the others.
        Field::Group(row) => members(row).filter(|(_, value)| !value.is_null()).collect(),
        Field::ListInternal(list) => list.elements().iter().map(to_json).collect(),
        Field::MapInternal(map) => {
            let name = |key| to_json(key).as_str().map_or_else(|| key.to_string(), String::from);
            map.entries().iter().map(|(key, value)| (name(key), to_json(value))).collect()
        }
        // Numbers and booleans print as JSON; dates and the like become strings.
        scalar => serde_json::from_str(&scalar.to_string()).unwrap_or_else(|_| scalar.to_string().into()),
    }
}
