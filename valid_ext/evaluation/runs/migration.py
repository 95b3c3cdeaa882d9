"""Brings a run folder of format 1 to format 2, in place.

Format 1 knew its model by name and by a sample of the weights, and its data by one hash for each suite.
Once those agree, the answers are taken to be this checkpoint's, to these questions.
"""

import hashlib
from typing import Any

from valid_ext.errors import InputError
from valid_ext.evaluation.files import write_json, write_whole
from valid_ext.evaluation.readers.records import read_json
from valid_ext.evaluation.runs.cells import json_lines, subject_fields, whole_lines
from valid_ext.evaluation.runs.folder import Run, refuse_changes, stored_format


def migrate(run: Run, model: Any) -> None:
    """Leave any other folder alone. run.json is written last, and each step before it can be repeated."""
    if stored_format(run.folder) != 1:
        return
    with run.lock:
        stored = read_json(run.path)
        if stored["format"] != 1:  # another process came first
            return
        settings = {name: value for name, value in run.identity["settings"].items() if name != "checkpoint"}
        if hasattr(model.config, "image_grid_pinpoints"):  # These were tiled, whatever was recorded.
            stored["settings"]["image_splitting"] = True
        refuse_changes(
            run.folder,
            {**stored.get("settings", {}), "seeds": stored.get("seeds")},
            {**settings, "weights": _sampled_weights(model), "seeds": run.seeds},
        )
        if stored.get("data") != run.identity["data"]:
            raise InputError(
                f"{run.folder} was run on other questions or photos, and its format 1 does not say which; "
                "run this command once on the files as they were, and then edit them"
            )
        for name, method in run.methods().items():
            write_json(run.method_path(name), method | {"seeds": run.seeds_of(method)})
        for suite in run.suites:
            subjects = {question.key: subject_fields(suite, question) for question in suite.questions}
            for path in (path for cell in run.all_cells(suite) for path in cell.files()):
                lines = (subjects.get(str(line["question_id"]), {}) | line for line in whole_lines(path))
                write_whole(path, json_lines(lines))
        write_json(run.path, run.identity)


def _sampled_weights(model: Any) -> str:
    digest = hashlib.sha256()
    for weight in model.parameters():
        if not weight.is_meta:  # offloaded
            sample = weight.detach().flatten()[:: weight.numel() // 64 + 1]
            digest.update(sample.float().cpu().numpy().tobytes())
    return digest.hexdigest()[:16]
