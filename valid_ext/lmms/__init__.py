"""The plug-in for lmms-eval, which finds `manifest` through its `lmms_eval.models` entry point."""

from typing import Any


def manifest() -> Any:
    from lmms_eval.models.registry_v2 import ModelManifest

    return ModelManifest("valid", chat_class_path="valid_ext.lmms.model.ValidModel")
