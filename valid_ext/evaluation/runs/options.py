"""The options of a run, which the command and `evaluation.evaluate` both take."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from valid_ext.evaluation.benchmarks.mme import Mme
from valid_ext.evaluation.benchmarks.suite import Suite
from valid_ext.evaluation.runs.experiment import Experiment, arms_for
from valid_ext.evaluation.runs.protocol import PAPER_SUFFIX, Protocol, paper_protocol
from valid_ext.evaluation.runs.runner import BenchmarkRunner
from valid_ext.hf.pipeline import Pipeline
from valid_ext.methods import Method


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    controls: bool
    sample: bool
    seeds: Sequence[int]
    suffix: str | None
    max_new_tokens: int | None
    batch_size: int
    paper: bool  # whether to follow the paper's protocol, of which the next two turn parts off
    squash: bool
    keep_instruction: bool

    def experiment(
        self,
        folder: Path,
        model: Mapping[str, Any],
        pipeline: Pipeline,
        suites: Sequence[Suite],
        methods: Mapping[str, Method],
    ) -> Experiment:
        """`model` is what `describe_model` says of the pipeline."""
        yes_no, suffix, protocol = suites[0].yes_no, self.suffix, Protocol()
        if self.paper:
            drops = isinstance(suites[0], Mme) and not self.keep_instruction
            pipeline, protocol = paper_protocol(pipeline, squash=self.squash, drops_instruction=drops)
            suffix = PAPER_SUFFIX if yes_no and suffix is None else suffix
        runner = BenchmarkRunner(pipeline, yes_no, suffix, self.max_new_tokens, self.batch_size, protocol)
        arms = arms_for(methods, runner, self.sample or self.paper, self.controls)
        return Experiment(folder, model, runner, suites, arms, self.seeds)
