"""Finds the questions and photos that a model cannot take, before any question is asked."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from valid_ext.errors import InputError
from valid_ext.evaluation.benchmarks.suite import Question, Suite
from valid_ext.evaluation.readers.records import refuse
from valid_ext.evaluation.runs.runner import BenchmarkRunner
from valid_ext.photos import Size

_PLAIN_SIZE = (224, 224)
_CHARACTERS_PER_TRIAL = 2000


def check_items(runner: BenchmarkRunner, suites: Sequence[Suite]) -> None:
    """Report them all by file and line. Each text is tried once, and each size of photo."""
    runner.trial(_PLAIN_SIZE)  # A fault here is the model's or the suffix's, and no question's.
    by_text: dict[str, list[Question]] = defaultdict(list)
    for question in (question for suite in suites for question in suite.questions):
        by_text[runner.text(question)].append(question)
    faults = dict(_text_faults(runner, list(by_text)))
    problems = [f"{q.origin}: {fault}" for text, fault in faults.items() for q in by_text[text]]

    # For each photo, the longest of its usable questions: the one that fills most of the context.
    by_size: dict[Size, list[Question]] = defaultdict(list)
    for suite in suites:
        for photo in suite.by_photo:
            if usable := [q for i in photo if runner.text(q := suite.questions[i]) not in faults]:
                longest = max(usable, key=lambda q: len(q.text))
                by_size[longest.size()].append(longest)
    for size, questions in by_size.items():
        if not _fault(runner, size, max(map(runner.text, questions), key=len)):
            continue
        of_photo = _fault(runner, size, None)
        for question in questions:
            if fault := of_photo or _fault(runner, size, runner.text(question)):
                problems.append(f"{question.origin}: with {question.image}, {fault}")
    refuse(problems)


def _fault(runner: BenchmarkRunner, size: Size, text: str | None) -> str | None:
    try:
        runner.trial(runner.reduced(size) or size, text)
    except InputError as error:
        return str(error)
    return None


def _text_faults(runner: BenchmarkRunner, texts: Sequence[str]) -> Iterator[tuple[str, str]]:
    """A trial pays for a photo, so many texts go into one, and are halved if it fails."""
    joined = "\n".join(texts)
    if len(texts) == 1:
        if fault := _fault(runner, _PLAIN_SIZE, joined):
            yield joined, fault
    elif len(joined) > _CHARACTERS_PER_TRIAL or _fault(runner, _PLAIN_SIZE, joined):
        yield from _text_faults(runner, texts[: len(texts) // 2])
        yield from _text_faults(runner, texts[len(texts) // 2 :])
