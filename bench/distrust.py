"""How well `distrust` tells invented objects from real ones: `python -m bench.distrust --help`.

It captions COCO photos with plain greedy decoding, and takes each class's first mention in each caption.
"""

from pathlib import Path
from typing import Any

import click
import numpy as np

import valid_ext
from bench.measure import save
from valid_ext.evaluation.benchmarks import chair
from valid_ext.hf.pipeline import Pipeline
from valid_ext.hf.questioning import AfterImages, Questioner
from valid_ext.things import find_things

PROMPT, NEW_TOKENS, BATCH = "Describe this image in detail.", 128, 17
SCORES = ("distrust", "position in the caption", "token probability")


def mentions(pipeline: Pipeline, suite: Any, first: int) -> list[list[float]]:
    """For a batch from photo `first` on: the photo, whether the mention is invented, whether it uses the
    class's own name, and its scores. The last two are signed so that more means less trust."""
    questions, tokenizer = suite.questions[first : first + BATCH], pipeline.processor.tokenizer
    streams = pipeline.streams(
        valid_ext.MaskOnly(0.0), [q.open() for q in questions], [PROMPT] * len(questions)
    )
    # What `valid_ext.distrust` does, less its own vision pass.
    questioner = Questioner(pipeline, AfterImages(pipeline, streams), streams.answer_start)
    start, found = streams.answer_start, []
    output = valid_ext.generate_from(
        streams, max_new_tokens=NEW_TOKENS, output_scores=True, return_dict_in_generate=True, use_cache=False
    )
    for row, tokens in enumerate(output.sequences[:, start:].tolist()):
        starts = [tokenizer.decode(tokens[:i], skip_special_tokens=True) for i in range(1, len(tokens) + 1)]
        firsts: dict[str, Any] = {}
        for thing in find_things(starts[-1]):
            for name in suite.vocabulary.mentions(thing.name)[-1:]:
                firsts.setdefault(name, thing)
        scores = questioner.distrust([(row, thing) for thing in firsts.values()])
        for (name, thing), score in zip(firsts.items(), scores, strict=True):
            place = next(i for i, text in enumerate(starts) if len(text) > thing.start)
            log_p = output.scores[place][row, tokens[place]].item()
            own_name = name.split()[-1] in thing.name
            found.append([first + row, name not in questions[row].label, own_name, score, place, -log_p])
    return found


def auroc(invented: np.ndarray, scores: np.ndarray) -> float:
    return float(np.sign(scores[invented][:, None] - scores[~invented]).mean() + 1) / 2


def with_interval(table: np.ndarray, column: int) -> str:
    """With the middle 95% of 2,000 resamples of the photos."""
    photos, random = (
        [table[table[:, 0] == photo] for photo in np.unique(table[:, 0])],
        np.random.default_rng(0),
    )
    draws = (
        np.concatenate([photos[i] for i in random.integers(len(photos), size=len(photos))])
        for _ in range(2000)
    )
    low, high = np.percentile([auroc(draw[:, 1] > 0, draw[:, column]) for draw in draws], [2.5, 97.5])
    return f"{auroc(table[:, 1] > 0, table[:, column]):.2f} [{low:.2f}, {high:.2f}]"


@click.command(help=__doc__)
@click.option("--model", "models", multiple=True, default=["HuggingFaceTB/SmolVLM-500M-Instruct"])
@click.option("--instances", type=Path, required=True)
@click.option("--synonyms", type=Path, required=True)
@click.option("--images", type=Path, required=True)
def main(models: tuple[str, ...], instances: Path, synonyms: Path, images: Path) -> None:
    (suite,), rows = chair.load(instances=instances, synonyms=synonyms, images=images), []
    for model in models:
        pipeline = Pipeline.load(model, image_splitting=False)
        batches = range(0, len(suite.questions), BATCH)
        table = np.array([row for first in batches for row in mentions(pipeline, suite, first)])
        for label, part in (("all", table), ("by the class's own name", table[table[:, 2] > 0])):
            figures = (with_interval(part, column) for column in range(3, 6))
            rows.append([model.split("/")[-1], label, len(part), int(part[:, 1].sum()), *figures])
    note = f"AUROC on {len(suite.questions)} photos, in {pipeline.dtype}, without image splitting."
    save("distrust", ["model", "mentions", "count", "invented", *SCORES], rows, [note])


if __name__ == "__main__":
    main()
