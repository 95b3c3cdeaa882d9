import functools
import os
from unittest import mock

import pytest

from tests.helpers import ROOT

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that a test can look inside its engine
os.environ["PYTHONPATH"] = str(ROOT)  # so that a server finds `quick_sampling`


@pytest.fixture(scope="session", autouse=True)
def inspect_models_in_process():
    """vLLM starts an interpreter to look at each new model class, to spare a GPU. That takes 20 seconds."""
    with mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda function: function()):
        yield


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Saves a family's tiny model, once, and returns its folder."""
    from tests.vllm.checkpoints import save

    return functools.cache(lambda family: save(family, tmp_path_factory.mktemp(family)))
