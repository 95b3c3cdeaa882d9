import pytest
import torch
from PIL import Image

from valid_ext import VCD
from valid_ext.evaluation.analysis.charts import step_chart
from valid_ext.evaluation.analysis.steps import describe_steps
from valid_ext.hf.trace import describe_step

CUT = ([0.55, *[0.05] * 9], [0.1] * 10)  # moves most, by the plausibility cut alone
SHARPENED = ([0.6, 0.4, *[1e-6] * 8], [0.1, 0.9, *[1e-6] * 8])
TURNED = ([0.51, 0.49, *[1e-6] * 8], [0.6, 0.4, *[1e-6] * 8])


def described(*steps):
    trace = []
    for base, reference in steps:
        logits, layer_logits = torch.tensor([base]).log(), torch.tensor([[reference]]).log()
        trace.append(describe_step(VCD(), logits, layer_logits, VCD().contrast(logits, layer_logits, 0)))
    return describe_steps(trace, "abcdefghij".__getitem__, "Well?", "")


def test_the_step_that_mattered_most_changed_its_token_or_else_moved_most_beyond_the_cut():
    assert described(CUT, SHARPENED, TURNED)["mattered_most"] == 3
    found = described(CUT, SHARPENED)
    assert found["mattered_most"] == 2
    assert found["steps"][0]["effect"] == pytest.approx(0)


def test_each_bar_is_labelled_with_its_own_size_beside_the_photo():
    photo, bars, entropy, weight = step_chart(described(TURNED), 1, Image.new("RGB", (8, 6))).axes
    assert photo.images[0].get_size() == (6, 8)
    assert [text.get_text() for text in bars.texts] == [f"{bar.get_height():.2f}" for bar in bars.patches]
    assert [axes.texts[0].get_text() for axes in (entropy, weight)] == ["0.67", "1.00"]
