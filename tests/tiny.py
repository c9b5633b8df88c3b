"""Tiny random checkpoints, made with transformers."""

import json
import shutil

import numpy as np
import safetensors.numpy
import tokenizers

VOCABULARY, END = 301, 256
TEMPLATE = (
    "{% for message in messages %}<|role|>{{ message.role }}\n{{ message.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}<|role|>assistant\n{% endif %}"
)
CONFIG = {
    "vocab_size": VOCABULARY,
    "hidden_size": 96,
    "intermediate_size": 33,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_local_experts": 7,
    "num_experts_per_tok": 4,
    "max_position_embeddings": 1500,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.15,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
    "initializer_range": 0.12,
    "rope_theta": 5000.0,
    "tie_word_embeddings": False,
    "experts_implementation": "eager",  # The grouped one refuses awkward widths.
    "bos_token_id": END,
    "eos_token_id": END,
}


def granite(seed=0, **changes):
    import torch
    import transformers

    torch.manual_seed(seed)
    family = "GraniteMoeShared" if "shared_intermediate_size" in changes else "GraniteMoe"
    config = getattr(transformers, f"{family}Config")(**CONFIG | changes)
    model = getattr(transformers, f"{family}ForCausalLM")(config)
    for name, weights in model.named_parameters():
        if "norm" in name:
            weights.data.uniform_(0.5, 1.5)
    return model.eval()


def logits_of(torch_model, ids):
    import torch

    with torch.no_grad():
        return torch_model.float()(torch.tensor(ids)[None]).logits[0].numpy()


def add_tokenizer(folder):
    """One token for each byte, then two special ones."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    model = tokenizers.models.BPE({piece: index for index, piece in enumerate(alphabet)}, [])
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>", "<|role|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": "<|end|>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def tokens(count, seed=0):
    return np.random.default_rng(seed).integers(VOCABULARY, size=count)


def text(words, seed=0):
    generator = np.random.default_rng(seed)
    lexicon = ["".join(generator.choice(list("etaoinshrdlu"), 4)) for _ in range(40)]
    lines = generator.choice(lexicon, (words // 10, 10))
    return "".join(" ".join(line) + "\n" for line in lines)


def copy(folder, destination):
    return shutil.copytree(folder, destination / "copy")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, edit):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    edit(tensors)
    (folder / "model.safetensors").unlink()
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
