"""Which checkpoint gave a run's answers: a hash of each file that loading it can read.

The files are hashed, and not the objects made from them, because those change with transformers' version.
"""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import xxhash

from valid_ext.errors import InputError
from valid_ext.evaluation.readers.records import read_json

_ADAPTER = "adapter_config.json"
# Not every file: training leaves logs and optimiser states beside the weights, and users leave results.
_READ = (
    *("*.safetensors", "*.safetensors.index.json", "config.json", "*_config.json"),
    *("chat_template.*", "additional_chat_templates/*", "qformer_tokenizer/*"),
    *("tokenizer*", "tekken.json", "vocab.*", "merges.txt", "*.model", "*.tiktoken"),
    *("added_tokens.json", "special_tokens_map.json"),
)
_SAFETENSORS = ("model.safetensors", "model.safetensors.index.json")
_READ_OTHERWISE = ("pytorch_model*.bin", "pytorch_model.bin.index.json")  # Qwen-VL's weights


def describe_model(name: str, pipeline: Any, image_splitting: bool) -> dict[str, Any]:
    """What of a loaded model decides its answers."""
    tower = pipeline.tower
    return {
        "model": str(Path(name).resolve()) if Path(name).is_dir() else name,
        "dtype": str(pipeline.dtype).removeprefix("torch."),
        "image_splitting": image_splitting,
        "max_image_tokens": pipeline.max_image_tokens,
        "blocks": tower and tower.blocks,
        "standard_layer": tower.standard if tower else -1,
        "norm": tower and tower.norm,
        "also_layers": tower and (tower.also or None),
        "checkpoint": describe_checkpoint(name),
    }


def describe_checkpoint(name: str) -> dict[str, Any]:
    """For a folder, or for a model of the hub that has been loaded: its `files`, and the hub's `revision`.

    An adapter's files include its base model's, under `base/`.
    """
    from huggingface_hub import try_to_load_from_cache

    cached = (
        () if Path(name).is_dir() else (try_to_load_from_cache(name, f) for f in ("config.json", _ADAPTER))
    )
    folder = next((Path(path).parent for path in cached if isinstance(path, str)), Path(name))
    patterns = _READ if any((folder / file).exists() for file in _SAFETENSORS) else (*_READ, *_READ_OTHERWISE)
    paths = {path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}
    if not paths:
        raise InputError(f"the files of the model {name} cannot be found")
    files = {
        path.relative_to(folder).as_posix(): _hash(path)
        for path in sorted(paths)
        if not path.name.startswith(".")
    }
    revision = None if Path(name).is_dir() else folder.name
    if _ADAPTER in files:
        base = describe_checkpoint(read_json(folder / _ADAPTER)["base_model_name_or_path"])
        files |= {f"base/{file}": digest for file, digest in base["files"].items()}
        revision = revision and base["revision"] and f"{revision} on {base['revision']}"
    return {"revision": revision, "files": files}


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
