"""Sentence embeddings from a sentence-transformers BERT, on packed batches.

python examples/embed.py "A cat sits on the mat." "Shares fell on Monday."
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import xnpy
from parts import program
from parts.bert_model import Bert
from parts.checkpoint import Checkpoint
from parts.lines import read_lines
from parts.program import ExampleError, in_range, on_failure
from parts.scores import not_finite
from parts.sentence_settings import read_settings
from parts.settings import read_json, read_tokenizer
from xnpy import Tensor, nn

FILES = "*.json", "model*.safetensors", "*_Pooling/config.json"


class Embedder:
    def __init__(self, folder: Path, device: xnpy.Backend, dtype: xnpy.DType) -> None:
        config, self.device = read_json(folder / "config.json"), device
        self.model = Bert(config, Checkpoint(xnpy.load(folder, device=device, dtype=dtype), dtype))
        self.settings = read_settings(folder, self.model.context)
        self.tokenizer = read_tokenizer(folder / "tokenizer.json")
        self.tokenizer.enable_truncation(self.settings.most_tokens)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        texts = [text.strip().lower() if self.settings.lower_case else text.strip() for text in texts]
        with on_failure("the model's tokenizer failed"):
            encoded = [each.ids for each in self.tokenizer.encode_batch_fast(texts)]
        if not all(encoded):
            raise ExampleError("a text is empty, and this model adds no token of its own")
        if (largest := max(map(max, encoded))) >= self.model.vocabulary:
            raise ExampleError(f"the tokenizer gives token {largest}, but the model has only {self.model.vocabulary}")
        return encoded

    def __call__(self, encoded: Sequence[Sequence[int]]) -> Tensor:
        """A vector for each text, in float32 at least. The texts lie end to end, so no work goes into padding."""
        sizes = np.array([len(ids) for ids in encoded])
        starts, owners = np.cumsum([0, *sizes]), np.repeat(np.arange(len(sizes)), sizes)
        positions = np.arange(len(owners)) - starts[owners]
        inputs = np.concatenate([np.array(ids) for ids in encoded]), positions, starts
        hidden = self.model(*(xnpy.asarray(each, device=self.device) for each in inputs))
        # Pooling is a product with each token's share in each text's vector.
        shares = np.zeros((len(sizes), len(owners)))
        shares[owners, np.arange(len(owners))] = positions == 0 if self.settings.pooling == "cls" else 1 / sizes[owners]
        wide = hidden.dtype.compute
        pooled = xnpy.asarray(shares, dtype=wide, device=self.device) @ xnpy.astype(hidden, wide, copy=False)
        return nn.normalize(pooled) if self.settings.normalize else pooled


def main(options: argparse.Namespace) -> None:
    if bool(options.texts) == bool(options.file):
        raise ExampleError("give the texts either as arguments or with --file")
    texts = (
        [*read_lines(options.file).values()] if options.file else [program.as_text(x, "a text") for x in options.texts]
    )
    dtype, results = xnpy.DType[options.dtype], []
    embedder = Embedder(program.locate(options.model, FILES), xnpy.backend(options.backend), dtype)
    for start in range(0, len(texts), options.batch):
        batch = texts[start : start + options.batch]
        vectors = embedder(embedder.encode(batch)).numpy()
        if not np.isfinite(vectors).all():
            raise not_finite("the embeddings", dtype)
        if options.json:
            results += vectors.tolist()
            continue
        for text, vector in zip(batch, vectors.tolist(), strict=True):
            print(" ".join(f"{value:.7g}" for value in vector), program.printable(" ".join(text.split())), sep="\t")
    if options.json:
        print(json.dumps({"texts": texts, "embeddings": results}))


def arguments() -> argparse.ArgumentParser:
    parser = program.parser_for(__doc__, "sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("texts", nargs="*", metavar="TEXT")
    parser.add_argument("--file", type=Path, help="UTF-8, with a text on each line")
    parser.add_argument("--batch", type=in_range(int, 1, 1024), default=32, help="the texts in a batch (default: 32)")
    return parser


if __name__ == "__main__":
    program.run(main, arguments())
