"""Which settings of SmolVLM's aligned layers matter, on the first token: `python -m bench.ablation`."""

import itertools
from dataclasses import replace

import click
from torch import Tensor

from bench.decode import ALIGNED
from bench.measure import save
from valid_ext import VaLiD
from valid_ext.cli.options import FILE, FOLDER
from valid_ext.evaluation.analysis.tuning import first_answers
from valid_ext.evaluation.benchmarks import pope
from valid_ext.evaluation.comparing.compare import compare
from valid_ext.evaluation.runs.runner import BenchmarkRunner
from valid_ext.hf.pipeline import Pipeline

POOL = (2, 4, 6, 8, 10, 11)


class EqualWeights(VaLiD):
    def contrast(self, logits: Tensor, layer_logits: Tensor, step: int) -> Tensor:
        return super().contrast(logits, layer_logits.float().mean(1, keepdim=True), step)  # in logit space


@click.command(help=__doc__)
@click.option("--images", type=FOLDER, required=True)
@click.option("--questions", type=FILE, required=True)
def main(images: str, questions: str) -> None:
    suite = pope.pool(pope.load(questions, images))
    runner = BenchmarkRunner(
        Pipeline.load("HuggingFaceTB/SmolVLM-500M-Instruct", image_splitting=False), yes_no=True
    )
    aligned = ALIGNED.resolve(runner.pipeline.architecture)
    arms = {
        "aligned layers 4, 6 and 8": [aligned],
        "not aligned": [replace(aligned, align=False)],
        'in "prob" space': [replace(aligned, space="prob")],
        "alpha 1, beta 0.2": [replace(aligned, alpha=1.0, beta=0.2)],
        "alpha 2": [replace(aligned, alpha=2.0)],
        "equal weights": [EqualWeights(**vars(aligned))],
        f"the 3 of layers {POOL} with the highest entropy": [replace(aligned, layers=POOL, k=3)],
        "any 3 of them, with equal weights: the mean": [
            EqualWeights(**vars(aligned) | {"layers": layers}) for layers in itertools.combinations(POOL, 3)
        ],
    }
    answers, plain = first_answers(
        runner, list(itertools.chain(*arms.values())), runner.batches(suite.questions)
    )
    each = iter(answers)
    table = {"greedy": [plain]} | {name: [next(each) for _ in methods] for name, methods in arms.items()}
    rows = [
        [row["method"], "{:+.1f} [{:+.1f}, {:+.1f}]".format(change["value"], *change["interval"])]
        for row in compare(suite, table, "greedy")[1:]
        for change in [row["differences"]["accuracy"]]
    ]
    save(
        "ablation",
        ["VaLiD", "accuracy against greedy [95% interval]"],
        rows,
        [f"SmolVLM-500M, {len(plain.texts)} questions."],
    )


if __name__ == "__main__":
    main()
