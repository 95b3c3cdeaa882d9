"""`distrust`: which of the things that an answer names are probably not there."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from PIL import Image

from valid_ext.errors import InputError
from valid_ext.hf.questioning import AfterImages, Ask, Questioner, pipeline_to_ask
from valid_ext.hf.wrappers import unwrap
from valid_ext.methods.mask import PLAIN
from valid_ext.things import find_things
from valid_ext.vision.architecture import Tower


class Mention(NamedTuple):
    text: str
    start: int  # `text` is `answer[start:end]`
    end: int
    distrust: float  # from 0 to 1. Above 0.5, the model says no when it is asked whether the thing is there.


def distrust(
    model: Any, processor: Any, photo: Any, answer: str, *, tower: Tower | None = None
) -> list[Mention]:
    """Each thing that the English `answer` says is in `photo`, a PIL image or a list of them, with a score.

    The answer may come from any method or model. `tower` describes an unlisted architecture.
    """
    photos = list(photo) if isinstance(photo, Sequence) else [photo]
    if not photos or not all(isinstance(each, Image.Image) for each in photos):
        raise InputError(f"photo must be a PIL image or a list of them, not {photo!r:.60}")
    if not isinstance(answer, str):
        raise InputError(f"answer must be one text, not {answer!r:.60}")
    pipeline = pipeline_to_ask(unwrap(model), processor, tower)
    things = find_things(answer)
    if not things:
        return []
    streams = pipeline.streams(PLAIN, [photos], [things[0].question])
    after_images = AfterImages(pipeline, streams)

    def afresh(rows: list[int], questions: list[str]) -> Any:
        return pipeline.streams(PLAIN, [photos] * len(rows), questions)

    ask: Ask = after_images if after_images.sound else afresh
    scores = Questioner(pipeline, ask, streams.prompt_ids().shape[1]).distrust(
        [(0, thing) for thing in things]
    )
    return [
        Mention(answer[t.start : t.end], t.start, t.end, score)
        for t, score in zip(things, scores, strict=True)
    ]
