"""Which record of a file answers which question, and why any other is left out."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from valid_ext.errors import InputError
from valid_ext.evaluation.answers.pairing import Evidence, Pairs
from valid_ext.evaluation.benchmarks.suite import Question, Suite
from valid_ext.evaluation.readers import fields
from valid_ext.evaluation.readers.records import Record, by_id, each, refuse

_SPLIT_OFFSET = 10_000_000  # LLaVA keeps all of POPE in one file, and adds this to each further split's ids


class Match(NamedTuple):
    pairs: Pairs
    notes: list[str]


class _Split(NamedTuple):
    """Some of a file's records, which may be its answers to the suite."""

    records: dict[str, Record]  # by the id of the question
    offset: int = 0


def match(
    path: Path, records: list[Record], suite: Suite, evidence: Evidence, partial: bool, offset: int | None
) -> Match:
    """Without `partial`, a question that is missing or an answer that cannot be accounted for is an error."""
    keys = each(records, suite.key_in)
    if all(key is None for key in keys):
        found = _without_ids(path, records, suite, evidence)
    else:
        keyed = each(zip(keys, records, strict=True), lambda item: _keyed(*item, suite))
        splits = _splits(keyed, suite, offset)
        related = [split for split in splits if suite.by_key.keys() & split.records.keys()]
        if not related and evidence.photo_fields and evidence.prompt_fields and suite.asks_several:
            found = _by_content(records, suite, evidence)  # The ids are of another kind, as MME's are.
        else:
            found = _choose(path, keyed, related or splits[:1], suite, evidence)

    notes = []
    if others := len(records) - len(found):
        notes.append(f"{others} answers are left out: they belong to other splits or questions.")
    unknown = [key for key in found if key not in suite.by_key]
    unexpected = [key for key in unknown if not suite.ignores(key)]
    # Records that show the right questions are no other split's, so the rest were dropped from this one.
    if not partial and not (suite.asks_several and evidence.prompt_fields and len(unknown) < len(found)):
        hint = "--partial leaves such answers out"
        refuse(
            [f"{found[key].origin}: id {key} is not a question of {suite.name}" for key in unexpected], hint
        )
    if unknown:
        notes.append(
            f"{len(unknown)} answers are left out: {suite.name} lacks their ids, such as {unknown[0]}."
        )
    missing = [question for question in suite.questions if question.key not in found]
    if len(missing) == len(suite.questions):
        raise InputError(f"{path} answers none of the questions of {suite.name}")
    if missing and not partial and suite.asks_several:
        hint = "--partial scores only the questions that have an answer"
        refuse([f"{path} has no answer to id {q.id} ({q.origin})" for q in missing], hint)
    if missing:
        notes.append(
            f"{len(missing)} of the {len(suite.questions)} questions have no answer and are not scored."
        )
    return Match([(found[q.key], q) for q in suite.questions if q.key in found], notes)


def _keyed(key: str | None, record: Record, suite: Suite) -> tuple[str, Record]:
    if key is None:
        raise record.error(f"no `{suite.id_fields[0]}`, which the other records have")
    return key, record


def _conflicts(records: dict[str, Record], suite: Suite, evidence: Evidence) -> list[str]:
    if not suite.asks_several:  # A caption's id is that of its photo, and any prompt may have asked for it.
        return []
    pairs = ((record, suite.by_key[key]) for key, record in records.items() if key in suite.by_key)
    return [problem for pair in pairs if (problem := evidence.conflict(*pair))]


def _splits(keyed: Sequence[tuple[str, Record]], suite: Suite, offset: int | None) -> list[_Split]:
    """A file holds several if its ids are offset as LLaVA's, or start again."""
    groups: dict[tuple[int, str], list[_Split]] = defaultdict(list)
    repeats = len({key for key, _ in keyed}) < len(keyed)
    for key, record in keyed:
        shift = offset or 0
        if numbered := key.isdecimal() and len(key) < 19 and suite.asks_several:
            if offset is None and key not in suite.by_key:
                shift = int(key) // _SPLIT_OFFSET * _SPLIT_OFFSET
            elif offset is not None and not -1 <= int(key) - offset < _SPLIT_OFFSET:
                continue
        own = str(int(key) - shift) if numbered and shift else key
        splits = groups[shift, str(record.fields.get(fields.CATEGORY[0])) if repeats else ""]
        if not splits or own in splits[-1].records:
            splits.append(_Split({}, shift))
        splits[-1].records[own] = record
    return [split for splits in groups.values() for split in splits]


def _choose(
    path: Path, keyed: Sequence[tuple[str, Record]], splits: list[_Split], suite: Suite, evidence: Evidence
) -> dict[str, Record]:
    """The one split whose records do not show other questions."""
    conflicts = [_conflicts(split.records, suite, evidence) for split in splits]
    fitting = [split for split, problems in zip(splits, conflicts, strict=True) if not problems]
    if not fitting:
        refuse(min(conflicts, key=len, default=[]), "if the file's ids are only shifted, give --id-offset")
        return {}
    if len(offsets := sorted({split.offset for split in fitting})) > 1:
        raise InputError(
            f"{path} holds several splits, and no prompt in it tells which is {suite.name}; "
            f"give --id-offset {' or '.join(map(str, offsets))}"
        )
    # A few ids that come again are a slip, where a split that starts again repeats most of them.
    chosen = fitting[0].records.keys()
    again = (chosen & split.records.keys() for split in splits if split.offset == offsets[0])
    if len(fitting) > 1 or any(ids and 2 * len(ids) <= len(chosen) for ids in again):
        keys = {id(record): key for key, record in keyed}
        by_id((record for _, record in keyed), lambda record: keys[id(record)])
        raise InputError(f"{path} answers some questions of {suite.name} twice")
    return fitting[0].records


def _without_ids(path: Path, records: list[Record], suite: Suite, evidence: Evidence) -> dict[str, Record]:
    """By position if the records agree with that, and otherwise by what they say."""
    same_length = len(records) == len(suite.questions)
    by_place = dict(zip(suite.by_key, records, strict=False))
    if same_length and not _conflicts(by_place, suite, evidence):
        return by_place
    if evidence.prompt_fields:  # A list that has dropped questions, as RePOPE has, keeps their numbers.
        by_number = {str(number): record for number, record in enumerate(records, 1)}
        if by_number.keys() >= suite.by_key.keys() and not _conflicts(by_number, suite, evidence):
            return by_number
    if evidence.photo_fields or evidence.prompt_fields:
        try:
            return _by_content(records, suite, evidence)
        except InputError:
            if same_length and not evidence.photo_fields:
                refuse(_conflicts(by_place, suite, evidence))
            raise
    raise InputError(
        f"{path} has no `{suite.id_fields[0]}` field, so it is matched by position, "
        f"but it has {len(records)} answers for {len(suite.questions)} questions"
    )


def _by_content(records: list[Record], suite: Suite, evidence: Evidence) -> dict[str, Record]:
    found: dict[str, Record] = {}

    def place(record: Record) -> None:
        possible: list[Question] = evidence.questions_of(record)
        if len({q.image for q in possible}) > 1 or (len(possible) > 1 and not evidence.prompt_fields):
            raise record.error(
                f"could answer {possible[0].origin} or {possible[1].origin}; "
                f"it needs a `{suite.id_fields[0]}`, or both its `image` and its `question`"
            )
        if free := [question for question in possible if question.key not in found]:
            found[free[0].key] = record
        elif possible:
            raise record.error(f"answers the same question as {found[possible[0].key].origin}")

    each(records, place)
    return found
