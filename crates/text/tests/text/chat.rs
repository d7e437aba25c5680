//! Chat templates against transformers.

use anyhow::Result;
use latentq_text::Tokenizer;
use serde_json::json;

use crate::support::{EXPECTED, QWEN, assert_fails, folder_with, open};

const VOCABULARY: (&str, &str) = ("tokenizer.json", include_str!("../fixtures/qwen/tokenizer.json"));

fn open_with(files: &[(&str, &str)]) -> Tokenizer {
    Tokenizer::open(folder_with(&[&[VOCABULARY], files].concat()).path()).unwrap()
}

fn render(template: &str) -> Result<String> {
    open_with(&[("chat_template.jinja", template)]).render_chat(&[], None, false)
}

#[test]
fn rendering_equals_transformers() {
    assert!(QWEN.has_chat_template());
    for chat in EXPECTED["chats"].as_array().unwrap() {
        for (key, add_generation_prompt) in [("rendered", false), ("prompt", true)] {
            let messages = chat["messages"].as_array().unwrap();
            let rendered = QWEN.render_chat(messages, chat.get("tools"), add_generation_prompt).unwrap();
            assert_eq!(rendered, chat[key].as_str().unwrap());
        }
    }
}

#[test]
fn template_files_take_precedence_in_order() {
    let files = [
        ("chat_template.jinja", "0\r\n"),
        ("tokenizer_config.json", r#"{"chat_template": "1"}"#),
        ("chat_template.json", "\u{feff}{\"chat_template\": \"2\"}"),
    ];
    for first in 0..files.len() {
        assert_eq!(open_with(&files[first..]).render_chat(&[], None, false).unwrap(), first.to_string());
    }
}

#[test]
fn tools_select_the_template_named_for_them() {
    let named = json!([{"name": "default", "template": "{{ eos_token }}"}, {"name": "tool_use", "template": "tools"}]);
    let config = json!({"chat_template": named}).to_string();
    let tokenizer =
        open_with(&[("tokenizer_config.json", &config), ("special_tokens_map.json", r#"{"eos_token": "</s>"}"#)]);
    assert_eq!(tokenizer.render_chat(&[], None, false).unwrap(), "</s>");
    assert_eq!(tokenizer.render_chat(&[], Some(&json!([{}])), false).unwrap(), "tools");
}

#[test]
fn the_date_is_fixed() {
    assert_eq!(render("{{ strftime_now('%B %d, %Y') }}").unwrap(), "January 01, 2025");
}

#[test]
fn endless_templates_are_refused() {
    let nested = "{% for a in range(99999) %}{% for b in range(99999) %}{{ b }}{% endfor %}{% endfor %}";
    assert_fails(render(nested), &["chat_template.jinja", "did not finish"]);
    assert_fails(render("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}"), &["recursion"]);
}

#[test]
fn a_broken_template_fails_only_when_used() {
    let tokenizer = open_with(&[("chat_template.jinja", "\n{% if %}")]);
    tokenizer.encode("plain text").unwrap();
    assert_fails(tokenizer.render_chat(&[], None, false), &["chat_template.jinja", "syntax error", ":2"]);
}

#[test]
fn a_model_without_a_template_gets_plain_lines() {
    let tokenizer = open("kimi");
    assert!(!tokenizer.has_chat_template());
    let messages = [
        json!({"role": "user", "content": [{"type": "text", "text": "Hi"}]}),
        json!({"role": "assistant", "content": "Wait. ", "tool_calls": [{"name": "f"}]}),
    ];
    assert_eq!(
        tokenizer.render_chat(&messages, Some(&json!(["f"])), true).unwrap(),
        "tools: [\"f\"]\nuser: Hi\nassistant: Wait. [{\"name\":\"f\"}]\nassistant:"
    );
    assert_fails(tokenizer.render_chat(&[json!("Hi")], None, false), &["message 1", "role"]);
}
