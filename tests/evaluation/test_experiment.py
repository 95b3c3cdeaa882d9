"""Methods that share a batch's start answer, and are timed, as if each ran alone."""

import time
from dataclasses import dataclass

import pytest

from tests.models import processors
from valid_ext import VCD, MaskOnly, Method, Tap
from valid_ext.evaluation.benchmarks.pope import Pope
from valid_ext.evaluation.benchmarks.suite import Question
from valid_ext.evaluation.runs.experiment import Arm, Experiment
from valid_ext.evaluation.runs.runner import BenchmarkRunner
from valid_ext.hf.prompt_builder import PromptBuilder
from valid_ext.hf.runner import LanguageModelRunner


@pytest.fixture
def answers(tmp_path):
    """Runs these methods on one question, and returns each one's answer under each seed."""
    processors.photo(1).save(photo := tmp_path / "1.png")
    suite = Pope("pope", [Question(1, photo.name, "Is there a dog?", True, photo=photo)])
    runner = BenchmarkRunner(processors.pipeline("llava"), yes_no=True, max_new_tokens=1)

    def run(seeds=(0,), **methods):
        arms = {name: Arm(method) for name, method in methods.items()}
        experiment = Experiment(tmp_path / "-".join(arms), {"model": "tiny"}, runner, [suite], arms, seeds)
        experiment.answer()
        cells = {name: experiment.run.cells(name, suite).values() for name in arms}
        return {name: [cell.answers()[0] for cell in each] for name, each in cells.items()}

    return run


def test_shared_work_counts_in_full_in_each_methods_seconds(answers, monkeypatch):
    clock = [0]

    def taking(seconds, function):
        def timed(*arguments, **named):
            clock[0] += seconds
            return function(*arguments, **named)

        return timed

    monkeypatch.setattr(PromptBuilder, "_record", taking(100, PromptBuilder._record))  # a vision pass
    monkeypatch.setattr(LanguageModelRunner, "__call__", taking(1, LanguageModelRunner.__call__))
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    found = answers(plain=MaskOnly(0.0), vcd=VCD(beta=0.0), mask=MaskOnly())
    assert {name: answer.seconds for name, [answer] in found.items()} == {
        "plain": 101,
        "vcd": 202,
        "mask": 101,
    }
    assert clock[0] == 202


@dataclass(frozen=True)
class AnyLayer(Method):
    seed: int = 0
    beta: float = 0.0

    def references(self):
        return (Tap(1 + self.seed % 2),)


def test_a_seed_may_choose_the_layer_that_a_method_reads(answers):
    by_seed = answers(seeds=(0, 1), both=AnyLayer())["both"]
    alone = [answers(**{f"seed{seed}": AnyLayer(seed)})[f"seed{seed}"][0] for seed in (0, 1)]
    assert [each.margin for each in by_seed] == [each.margin for each in alone]
    assert by_seed[0].margin != by_seed[1].margin
