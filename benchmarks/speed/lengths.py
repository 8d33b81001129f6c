"""Steps on text whose length keeps changing, with a one-layer Transformer of width 32."""

import statistics
import time

import numpy as np
from mindspore import Tensor

from speed.ours import Ours
from speed.workloads import transformer

LENGTHS = range(9, 49)


def main() -> None:
    work = transformer(32, 1, max(LENGTHS))
    outer = Ours(work).outer

    def step(*lengths: int) -> float:
        pairs = zip((work.train, work.val), lengths, strict=True)
        batches = [(Tensor(tokens[:, :n]), Tensor(labels)) for (tokens, labels), n in pairs]
        start = time.perf_counter()
        outer.step(*batches)
        return time.perf_counter() - start

    random = np.random.default_rng(0)
    meeting = sum(map(step, random.permutation(LENGTHS), random.permutation(LENGTHS)))
    pairs = statistics.median(step(*random.choice(LENGTHS, 2)) for _ in range(100))
    # Often enough for most of them to be compiled whole.
    longest = statistics.median(step(max(LENGTHS), max(LENGTHS)) for _ in range(100))
    print(f"| Meeting each length in both losses | {meeting:.1f} s |")
    print(f"| Then a step on a random pair of lengths | {pairs * 1e3:.1f} ms |")
    print(f"| A warm step at the greatest length | {longest * 1e3:.1f} ms |")


if __name__ == "__main__":
    main()
