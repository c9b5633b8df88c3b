"""Small vocabularies of each kind, whose tokens cut words, characters and runs at odd places."""

import json
import random

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from moejax.text.tiktoken import PATTERN
from moejax.text.tokenizer import Tokenizer

KINDS = ["byte-level", "sentencepiece", "legacy", "unigram"]
MARKS = ["<s>", "</s>", "<|open|>", "<|shut|>"]
TYPED = ["/nothink", "<|fim_prefix|>", "<fim_middle>", "<｜fim▁hole｜>", "[SUFFIX]", "<|file_sep|>"]
TAGS = ["<think>", "</think>", "<|tool_call|>"]
WORDS = ["one", " two", "aaaa", " ", "  ", "\n", "123", "你好", "🙂", "é", "<", "|", ">", "s", "."]
# It puts fields side by side, and between brackets of its own.
TEMPLATE = (
    "{{ bos_token }}{{ note }}{% for t in tools or [] %}{{ t.function.name }}"
    "{{ t.function.description }}{{ t | tojson }}{% endfor %}"
    "{% for m in messages %}<|open|>{{ m.role }}\n{{ m.name }}{{ m.reasoning_content }}"
    "{{ m.content | trim }}{% for c in m.tool_calls %}{{ c.id }}{{ c.function.name }}"
    "{% for key, value in c.function.arguments | items %}<{{ key }}>{{ value }}{% endfor %}"
    "{% endfor %}<|shut|>{% endfor %}{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"
)


def prose(seed, words):
    return "".join(random.Random(seed).choices(WORDS, k=words))


def _trained(tokenizer, **options):
    trainer = trainers.BpeTrainer(show_progress=False, **options)
    tokenizer.train_from_iterator([prose(0, 400), "a" * 64, "7" * 30], trainer)
    return tokenizer


def plain(kind):
    """A vocabulary without added tokens."""
    tokenizer = tokenizers.Tokenizer(models.BPE())
    if kind == "byte-level":
        split = pre_tokenizers.Split(tokenizers.Regex(PATTERN), "isolated")
        spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, spell])
        tokenizer.decoder = decoders.ByteLevel()
        return _trained(tokenizer, vocab_size=310, initial_alphabet=spell.alphabet())

    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    learned = json.loads(_trained(tokenizer, vocab_size=60, limit_alphabet=17).to_str())["model"]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += learned["vocab"]
    if kind == "unigram":
        tokenizer.model = models.Unigram([(piece, -1.0) for piece in pieces], 0, True)
    else:
        numbered = {piece: index for index, piece in enumerate(pieces)}
        merges = [tuple(pair) for pair in learned["merges"]]
        tokenizer.model = models.BPE(numbered, merges, unk_token="<unk>", byte_fallback=True)
    if kind == "legacy":
        tokenizer.pre_tokenizer = None
        spaces = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(spaces)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return tokenizer


def write(folder, kind="byte-level", special=(), unflagged=(), around=None, **settings):
    """Returns our tokenizer, and the library's. `around` is what the library puts around a text."""
    theirs = plain(kind)
    theirs.add_special_tokens([*MARKS, *TYPED, *TAGS, *special])
    theirs.add_tokens(list(unflagged))
    if around := around or (kind != "byte-level" and "<s> $A"):
        ids = [(name, theirs.token_to_id(name)) for name in MARKS]
        theirs.post_processor = processors.TemplateProcessing(around, special_tokens=ids)
    theirs.save(str(folder / "tokenizer.json"))
    usual = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(usual | settings))
    return Tokenizer(folder), theirs


def user(content):
    return {"role": "user", "content": content}
