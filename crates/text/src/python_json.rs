//! The `tojson` filter of chat templates, which must space and escape as Python's `json.dumps` does.

use minijinja::value::Kwargs;
use minijinja::{Error, ErrorKind};
use serde_json::Value;

/// Takes the keywords that transformers allows: `ensure_ascii`, `indent`, `separators` and `sort_keys`.
pub fn tojson(value: minijinja::Value, keywords: Kwargs) -> Result<String, Error> {
    let invalid = |message: String| Error::new(ErrorKind::InvalidOperation, format!("tojson: {message}"));
    let indent = keywords.get::<Option<u8>>("indent")?.map(usize::from);
    let separators = keywords.get::<Option<Vec<String>>>("separators")?;
    let (comma, colon) = match separators.as_deref() {
        None => (if indent.is_some() { "," } else { ", " }, ": "),
        Some([comma, colon]) => (comma.as_str(), colon.as_str()),
        Some(_) => return Err(invalid("`separators` must be a pair".into())),
    };
    let mut value = serde_json::to_value(&value).map_err(|error| invalid(error.to_string()))?;
    if keywords.get::<Option<bool>>("sort_keys")? == Some(true) {
        value.sort_all_objects();
    }
    let json = Layout { indent, comma, colon }.write(&value, 0);
    let ensure_ascii = keywords.get::<Option<bool>>("ensure_ascii")? == Some(true);
    keywords.assert_all_used()?;
    Ok(if ensure_ascii { escape_beyond_ascii(&json) } else { json })
}

struct Layout<'a> {
    indent: Option<usize>,
    comma: &'a str,
    colon: &'a str,
}

impl Layout<'_> {
    fn write(&self, value: &Value, depth: usize) -> String {
        let member = |(key, item): (&String, _)| {
            format!("{}{}{}", Value::from(key.as_str()), self.colon, self.write(item, depth + 1))
        };
        match value {
            Value::Array(items) => {
                format!("[{}]", self.join(items.iter().map(|item| self.write(item, depth + 1)), depth))
            }
            Value::Object(members) => format!("{{{}}}", self.join(members.iter().map(member), depth)),
            _ => value.as_f64().filter(|_| value.is_f64()).map_or_else(|| value.to_string(), python_float),
        }
    }

    fn join(&self, items: impl Iterator<Item = String>, depth: usize) -> String {
        let line_start =
            |depth| self.indent.map(|width| format!("\n{}", " ".repeat(width * depth))).unwrap_or_default();
        let items: Vec<String> = items.map(|item| line_start(depth + 1) + &item).collect();
        if items.is_empty() { String::new() } else { items.join(self.comma) + &line_start(depth) }
    }
}

/// Rust switches to exponents where Python does, but Python gives them a sign and two digits.
fn python_float(number: f64) -> String {
    let text = format!("{number:?}");
    let parts = text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?)));
    parts.map(|(digits, exponent)| format!("{digits}e{exponent:+03}")).unwrap_or(text)
}

fn escape_beyond_ascii(json: &str) -> String {
    let escape = |unit: u16| match u8::try_from(unit) {
        Ok(byte @ ..=b'~') => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    json.encode_utf16().map(escape).collect()
}
