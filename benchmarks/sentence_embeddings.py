"""examples/embed.py beside transformers on the CPU: all-MiniLM-L6-v2 in float32, on the same batches of texts.

python benchmarks/sentence_embeddings.py

The lengths are mixed as those of paragraphs are: most are short, and a few reach the model's limit. transformers pads
each batch to its longest text. Tokenizing is not timed.
"""

import argparse
import functools
import sys
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parent.parent / "examples"))

import embed
import numpy as np
import torch
import transformers
from turns import medians, rate

import xnpy
from parts import program


def padded(batch: list[list[int]]) -> Any:
    return torch.nn.utils.rnn.pad_sequence([torch.tensor(ids) for ids in batch], batch_first=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=8, help="texts in a batch")
    parser.add_argument("--batches", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    folder = program.locate(embed.arguments().get_default("model"), embed.FILES)
    embedder = embed.Embedder(folder, xnpy.backend("cpu"), xnpy.float32)
    model: Any = transformers.AutoModel.from_pretrained(folder).eval()
    model.pooler = None
    random = np.random.default_rng(0)
    sizes = random.lognormal(np.log(60), 0.7, (options.batches, options.batch)).astype(int)
    sizes = sizes.clip(4, embedder.settings.most_tokens)
    batches = [[random.integers(1000, 30_000, size).tolist() for size in row] for row in sizes]
    rectangles = [padded(batch) for batch in batches]

    def ours() -> list[Any]:
        return [embedder(batch).numpy() for batch in batches]

    def theirs() -> list[Any]:
        vectors = []
        with torch.inference_mode():
            for ids in rectangles:
                mask = ids != 0
                total = (model(ids, attention_mask=mask).last_hidden_state * mask[..., None]).sum(1)
                vectors.append(torch.nn.functional.normalize(total / mask.sum(1, keepdim=True)).numpy())
        return vectors

    if not (error := np.abs(np.array(ours()) - np.array(theirs())).max()) < 1e-5:
        raise SystemExit(f"the embeddings differ by {error:.1e}, so nothing was timed")
    padding = 1 - sizes.sum() / sum(ids.numel() for ids in rectangles)
    print(f"{embedder.device.description}; torch {torch.__version__}; transformers {transformers.__version__}")
    print(f"{sizes.size} texts of {sizes.min()} to {sizes.max()} tokens; padded batches are {padding:.0%} padding")
    mine, other = medians([functools.partial(rate, sizes.size, work) for work in (ours, theirs)], options.rounds)
    print(f"xnpy {mine:.1f}, transformers {other:.1f} texts/s: {mine / other:.2f}x")


if __name__ == "__main__":
    main()
