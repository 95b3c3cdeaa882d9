"""Reading run folders in tests."""

import json


def texts(path):
    return [(line["question_id"], line["text"]) for line in map(json.loads, path.read_text().splitlines())]


def rows(folder, suite="pope"):
    return {row["method"]: row for row in json.loads((folder / "results.json").read_text())["results"][suite]}


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.json*")}


def snapshot(folder):
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")
    }
