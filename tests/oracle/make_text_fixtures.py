"""Writes the fixtures of crates/text, with expected values from tokenizers, tiktoken, transformers and pyarrow.

Run it from anywhere: python tests/oracle/make_text_fixtures.py
"""

import base64
import json
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import tiktoken
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

FIXTURES = Path(__file__).parents[2] / "crates/text/tests/fixtures"

SAMPLES = [
    "",
    " ",
    "The keeper's lamp didn't fail; WE'LL see it at 12:45, they've said. McDonald's iPhone XMLHttpRequest",
    "def mean(values):\n\tif not values:\n        return 0.0   \n\n\n    return sum(values) / len(values)  # 1e-5\r\n",
    "1234567890 3.14159 ½ ²³ ٣٤٥ １２３ x1y22z333",
    "灯塔的守护人每天傍晚点灯，清晨熄灯。Mixed中文and日本語のカタカナ、ひらがな々〇。등대지기는 불을 켠다.",
    "Смотритель зажигает маяк. Ο φάρος ανάβει. يضيء الحارس المنارة. רַב. दीपस्तंभ जलता है। ประภาคารสว่าง",
    "café cafe\u0301 A\u030a \u212b \u1112\u1161\u11ab ﬁ İstanbul Straße ǅ",
    "🙂 👩\u200d👩\u200d👧 🇫🇷 \u00a0\u3000\u2028\u00ad\u200b\x7f\x01 aaaaaaaaaaa ========= ...!?\n/path",
    "<|open|>user\nhello<|end of turn|> <|reserved_token_702|><|open",
]
SPECIAL = ["<|open|>", "<|end of turn|>"]
VOCABULARY = 700

QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LEAD = r"[^\r\n\p{L}\p{N}]?"
CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
KIMI_PATTERN = (
    rf"[\p{{Han}}]+|{LEAD}{UPPER}*{LOWER}+{CONTRACTION}|{LEAD}{UPPER}+{LOWER}*{CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

# Uses what published templates rely on: block trimming, namespaces, Python methods, loop controls and tojson.
TEMPLATE = """\
{{ bos_token }}
{% set state = namespace(turns=0) %}
{% if tools is not none %}
    {% for tool in tools %}
{{ tool | tojson }}
{{ tool | tojson(indent=2, sort_keys=true) }}
{{ tool | tojson(ensure_ascii=true, separators=(',', ':')) }}
    {% endfor %}
{% endif %}
{% for message in messages %}
    {% if message.role not in ['system', 'user', 'assistant', 'tool'] %}
        {{ raise_exception('unknown role ' ~ message.role) }}
    {% elif message.role == 'system' and not loop.first %}
        {% continue %}
    {% endif %}
    {% set state.turns = state.turns + 1 %}
<|open|>{{ message['role'].upper() }} {{ state.turns }}/{{ messages[::-1] | length }} {{ loop.last }}
    {% generation %}
    {{- message.content.split('</think>')[-1].strip() }}
    {% endgeneration %}
    {% if 'tool_calls' in message %}
        {% for name, value in message.tool_calls[0].function.arguments.items() %}
{{ name }}={{ value }}
        {% endfor %}
    {% endif %}
{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}<|open|>ASSISTANT{% endif %}
"""
TOOLS = [{"name": "tide", "about": "<marée> & 'ebb' 🌊\n", "limits": [1, 2.0, 1e-05, 1e22, None, True], "more": {}}]
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Brest", "days": [1, 2], "k": 0.5}}}
CHATS: list[dict[str, Any]] = [
    {"messages": [{"role": "user", "content": " Hello, 世界 "}, {"role": "assistant", "content": "x</think> Hi."}]},
    {
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "When is high tide?"},
            {"role": "system", "content": "Skipped."},
            {"role": "assistant", "content": "", "tool_calls": [CALL]},
            {"role": "tool", "content": "06:10"},
        ],
        "tools": TOOLS,
    },
]


def write_json(name: str, value: Any) -> None:
    path = FIXTURES / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, ensure_ascii=False, separators=(",", ":")) + "\n", encoding="utf-8")


def train_byte_level(split: pre_tokenizers.PreTokenizer, special: list[str], size: int) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(SAMPLES, trainer)
    tokenizer.add_special_tokens(special)
    return tokenizer


def qwen_style() -> Tokenizer:
    """NFC and Qwen's pattern, in a file that also asks for truncation, padding and a first token."""
    tokenizer = train_byte_level(pre_tokenizers.Split(Regex(QWEN_PATTERN), "isolated"), SPECIAL, size=600)
    tokenizer.normalizer = normalizers.NFC()
    first = (SPECIAL[0], tokenizer.token_to_id(SPECIAL[0]))
    tokenizer.post_processor = processors.TemplateProcessing(single=f"{SPECIAL[0]} $A", special_tokens=[first])
    tokenizer.enable_truncation(8)
    tokenizer.enable_padding(length=8)
    return tokenizer


def llama_style() -> Tokenizer:
    """Prepends a space and merges across words, so a text cannot simply be cut and encoded in parts."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1, 0)])
    trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=["<unk>", *SPECIAL], show_progress=False)
    tokenizer.train_from_iterator(SAMPLES, trainer)
    return tokenizer


def write_tokenizer(name: str, tokenizer: Tokenizer) -> list[dict[str, Any]]:
    write_json(f"{name}/tokenizer.json", json.loads(tokenizer.to_str()))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    encoded = [tokenizer.encode(text, add_special_tokens=False).ids for text in SAMPLES]
    return [{"ids": ids, "decoded": tokenizer.decode(ids, skip_special_tokens=False)} for ids in encoded]


def write_tiktoken() -> list[dict[str, Any]]:
    # Trained on longer pieces than Kimi's, so that a wrong split shows up as different ids.
    trained = train_byte_level(pre_tokenizers.Split("\n", "merged_with_previous"), [], size=VOCABULARY - 1)
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    ranks = {bytes(byte_of[letter] for letter in token): rank for token, rank in trained.get_vocab().items()}
    ranks[b"Request"] = len(ranks)  # No merge reaches it: it is found only as a whole word.
    assert len(ranks) == VOCABULARY

    names = dict(enumerate(SPECIAL, VOCABULARY))
    special = {names.get(id, f"<|reserved_token_{id}|>"): id for id in range(VOCABULARY, VOCABULARY + 256)}
    write_json("kimi/tokenizer_config.json", {"added_tokens_decoder": {id: {"content": names[id]} for id in names}})
    lines = [b"%s %d\n" % (base64.b64encode(token), ranks[token]) for token in sorted(ranks, key=ranks.__getitem__)]
    (FIXTURES / "kimi/tiktoken.model").write_bytes(b"".join(lines))

    encoding = tiktoken.Encoding("kimi", pat_str=KIMI_PATTERN, mergeable_ranks=ranks, special_tokens=special)
    encoded = [encoding.encode(text, allowed_special="all") for text in SAMPLES]
    return [{"ids": ids, "decoded": encoding.decode(ids)} for ids in encoded]


def write_chats() -> list[dict[str, Any]]:
    bos = {"__type": "AddedToken", "content": SPECIAL[0]}
    write_json("qwen/tokenizer_config.json", {"bos_token": bos, "eos_token": SPECIAL[1], "chat_template": TEMPLATE})
    tokenizer = PreTrainedTokenizerFast.from_pretrained(FIXTURES / "qwen")

    def render(chat: dict[str, Any], prompt: bool) -> Any:
        options = {"tools": chat.get("tools"), "add_generation_prompt": prompt}
        return tokenizer.apply_chat_template(chat["messages"], tokenize=False, **options)

    return [chat | {"rendered": render(chat, False), "prompt": render(chat, True)} for chat in CHATS]


def write_parquet() -> None:
    texts = pa.table({"id": range(len(SAMPLES) + 1), "text": [*SAMPLES, None]})
    for compression in ["snappy", "zstd", "gzip"]:
        pq.write_table(texts, FIXTURES / f"text-{compression}.parquet", compression=compression, row_group_size=4)
    tools = [json.dumps(chat["tools"]) if "tools" in chat else None for chat in CHATS]
    chats = pa.table({"messages": [chat["messages"] for chat in CHATS], "tools": tools})
    pq.write_table(chats, FIXTURES / "chat.parquet", store_schema=False)
    pq.write_table(pa.table({"body": ["words"]}), FIXTURES / "other-column.parquet")


def main() -> None:
    encoded = {
        "qwen": write_tokenizer("qwen", qwen_style()),
        "llama": write_tokenizer("llama", llama_style()),
        "kimi": write_tiktoken(),
    }
    write_json("expected.json", {"samples": SAMPLES, "encoded": encoded, "chats": write_chats()})
    write_parquet()


if __name__ == "__main__":
    main()
