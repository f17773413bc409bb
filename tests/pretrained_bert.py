"""A very small BERT in the layout of transformers, with random weights."""

import json

import safetensors.numpy

from tests.networks import normal

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film", "a", "the", "##s", "cafe", ",", '"', "="]
CONFIG = {
    "model_type": "bert",
    "num_hidden_layers": 1,
    "hidden_size": 8,
    "num_attention_heads": 2,
    "intermediate_size": 12,
    "vocab_size": len(WORDS),
    "max_position_embeddings": 40,
    "type_vocab_size": 2,
}


def tensors():
    block = "encoder.layer.0"
    tables = {"word": len(WORDS), "position": 40, "token_type": 2}
    shapes = {f"embeddings.{name}_embeddings.weight": (count, 8) for name, count in tables.items()}
    square = ("attention.self.query", "attention.self.key", "attention.self.value", "attention.output.dense")
    dense = {f"{block}.{name}": (8, 8) for name in square} | {"pooler.dense": (8, 8)}
    for name, shape in (dense | {f"{block}.intermediate.dense": (12, 8), f"{block}.output.dense": (8, 12)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    for name in ("embeddings", f"{block}.attention.output", f"{block}.output"):
        shapes |= {f"{name}.LayerNorm.gamma": (8,), f"{name}.LayerNorm.beta": (8,)}
    return {
        f"bert.{name}": 0.3 * normal(*shape, seed=seed) + name.endswith("gamma")
        for seed, (name, shape) in enumerate(shapes.items())
    }


def write(folder, arrays=None, words=WORDS, **config):
    folder.mkdir(exist_ok=True)
    safetensors.numpy.save_file(arrays or tensors(), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG | config))
    (folder / "vocab.txt").write_text("\n".join(words) + "\n", encoding="utf-8")
    return folder
