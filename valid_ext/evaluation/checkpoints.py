"""Which checkpoint gave a run's answers: a hash of each file that loading it can read.

The files are hashed, and not the objects made from them, because those change with transformers' version.
"""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import xxhash

# Not every file: training leaves logs and optimiser states beside the weights, and users leave results.
_READ = (
    *("*.safetensors", "*.safetensors.index.json", "config.json", "*_config.json"),
    *("chat_template.*", "additional_chat_templates/*", "qformer_tokenizer/*"),
    *("tokenizer*", "tekken.json", "vocab.*", "merges.txt", "*.model", "*.tiktoken"),
    *("added_tokens.json", "special_tokens_map.json"),
)


def describe_checkpoint(name: str) -> dict[str, Any]:
    """For a folder, or for a model of the hub that has been loaded: its `files`, and the hub's `revision`."""
    from transformers.utils import cached_file

    folder = Path(cached_file(name, "config.json", local_files_only=True)).parent
    paths = {path for pattern in _READ for path in folder.glob(pattern) if path.is_file()}
    return {
        "revision": None if Path(name).is_dir() else folder.name,
        "files": {
            path.relative_to(folder).as_posix(): _hash(path)
            for path in sorted(paths)
            if not path.name.startswith(".")
        },
    }


def same_checkpoint(first: Mapping[str, Any] | None, second: Mapping[str, Any] | None) -> bool:
    """Two caches may hold different parts of one revision, and two revisions may differ only in a README."""
    if not first or not second:
        return False
    same_revision = first["revision"] is not None and first["revision"] == second["revision"]
    shared = first["files"].keys() & second["files"].keys()
    names = shared if same_revision else first["files"].keys() | second["files"].keys()
    return all(first["files"].get(name) == second["files"].get(name) for name in names)


def _hash(path: Path) -> str:
    with path.open("rb") as file:  # as fast as the file can be read, which SHA-256 is not
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()  # type: ignore[arg-type,unused-ignore]
