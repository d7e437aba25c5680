//! Tests of the public interface. `tests/oracle/make_text_fixtures.py` writes the fixtures and their expected values.

mod chat;
mod files;
mod support;
mod tokenizers;
mod windows;
