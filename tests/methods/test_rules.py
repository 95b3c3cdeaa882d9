"""Each method's rule and reference, against its paper's formula."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from tests.hf.helpers import close
from tests.models import tiny
from tests.op.reference import peaked
from valid_ext import (
    M3ID,
    RITUAL,
    VCD,
    Chain,
    DeCo,
    DoLa,
    MaskOnly,
    Method,
    Streams,
    Tower,
    VaLiD,
    load_settings,
)
from valid_ext.errors import InputError
from valid_ext.methods.ritual import Augmented
from valid_ext.methods.storage import FORMAT, describe
from valid_ext.methods.vcd import Noised
from valid_ext.vision.architecture import FAMILIES, Architecture

ARCHITECTURE = Architecture(Tower("blocks", 23), 24, FAMILIES["llava"])
Z, R = peaked(3, 2, 50)


def on_head(scores, beta):
    p = Z.softmax(-1)
    return scores.masked_fill(p < beta * p.amax(-1, keepdim=True), -math.inf).softmax(-1)


def test_vcd_ritual_and_the_mask():
    close(VCD(alpha=0.7).contrast(Z, R[:, :1], 0).exp(), on_head(1.7 * Z - 0.7 * R[:, 0], 0.1))
    close(RITUAL().contrast(Z, R[:, :1], 0).exp(), on_head(Z + 3 * R[:, 0], 0.1))
    close(MaskOnly(0.6).contrast(Z, R[:, :0], 0).exp(), on_head(Z, 0.6))


@pytest.mark.parametrize(("step", "alpha"), [(0, math.exp(0.2) - 1), (40, math.e - 1), (10**6, 10)])
def test_m3id_grows_with_the_step_and_spares_confident_rows(step, alpha):
    logits = Z / torch.tensor([[10], [10], [0.1]])
    method, r = M3ID(offset=10), R[:, :1] / 10
    expected = torch.cat([((1 + alpha) * logits - alpha * r[:, 0])[:2], logits[2:]]).softmax(-1)
    close(method.contrast(logits, r, step).exp(), expected)
    assert method.contested(logits, step).tolist() == [True, True, False]
    assert not M3ID().contested(logits, 0).any()


@pytest.mark.parametrize(("a", "b"), [(1.0, 1.0), (0.5, 0.8)])
def test_claim_1_the_two_orders_differ_by_the_references_difference(a, b):
    torch.manual_seed(0)
    base, layers, noised = (0.03 * torch.randn(3, 1, 1, 20)).unbind()  # close, so that nothing is clamped
    valid, vcd = VaLiD([12], alpha=a, beta=0), VCD(alpha=b, beta=0, space="prob")
    one = Chain(valid, vcd).resolve(ARCHITECTURE).contrast(base[0], torch.cat([layers, noised], 1), 0).exp()
    other = Chain(vcd, valid).resolve(ARCHITECTURE).contrast(base[0], torch.cat([noised, layers], 1), 0).exp()
    p, e, n = (x[0].softmax(-1) for x in (base, layers, noised))
    torch.testing.assert_close((one - other).abs(), a * b * (n - e).abs(), rtol=0, atol=1e-6)
    if a == b == 1:
        torch.testing.assert_close((one, other), (4 * p - n - 2 * e, 4 * p - 2 * n - e), rtol=0, atol=1e-6)


@pytest.mark.parametrize(("count", "scale"), [(4, 1), (1, 300)], ids=["several", "far below -100"])
def test_dola_contrasts_with_the_furthest_exit(count, scale):
    logits, exits = (each.double() for each in peaked(16, count, 50))
    p, log_q = logits.softmax(-1)[:, None], (scale * exits).log_softmax(-1)
    mean = (p + log_q.exp()) / 2
    divergence = (p * (p / mean).log() + log_q.exp() * (log_q - mean.log())).sum(-1)
    scores = p[:, 0].log() - log_q[range(16), divergence.argmax(1)]
    expected = scores.masked_fill(p[:, 0] < 0.1 * p.amax(-1), -math.inf).softmax(-1)
    close(DoLa().contrast(logits.float(), scale * exits.float(), 0).exp(), expected.float())


@pytest.mark.parametrize("top_k", [20, 2])
def test_deco_adds_the_exit_that_is_surest_of_a_head_token(top_k):
    logits, exits = (each / 2 for each in peaked(16, 4, 50))
    logits[0, 3], method = 100, DeCo(top_k=top_k)
    result, contested = method.contrast(logits, exits, 0).exp(), method.contested(logits, 0)
    for row, (z, r) in enumerate(zip(logits, exits, strict=True)):
        p, order = z.softmax(-1).sort(descending=True)
        head = order[: min(int(torch.searchsorted(p.cumsum(0), 0.9)) + 1, top_k)]
        m, anchor = r.softmax(-1)[:, head].amax(1).max(0)
        close(result[row], torch.zeros(50).index_put([head], (z + 0.6 * m * r[anchor])[head].softmax(0)))
        assert contested[row] == (len(head) > 1)


def test_default_exits():
    architecture = replace(ARCHITECTURE, language_depth=32)
    assert DoLa().resolve(architecture).exits == tuple(range(16, 32, 2))
    assert DeCo().resolve(architecture).exits == tuple(range(20, 29))


def test_references_sleep_only_where_the_rule_is_known_not_to_need_them():
    class Own(Method):
        def contrast(self, logits, layer_logits, step):
            return layer_logits[:, 0].log_softmax(-1)

    class Ramp(Method):
        def op_arguments(self, logits, step):
            return {"alpha": step / 10, "beta": 0.0}

    assert Own().contested(1e4 * Z, 0).all() and not VCD().contested(1e4 * Z, 0).any()
    assert Ramp().contested(Z, 1).all() and not Ramp().contested(Z, 0).any()
    assert Ramp().is_one_call and not Own().is_one_call


def test_a_chain_cuts_once_on_the_base():
    chain = Chain(VaLiD([12], beta=0.5, space="logit"), VCD(beta=0.99)).resolve(ARCHITECTURE)
    close(chain.contrast(Z, R, 0).exp(), on_head(4 * Z - 2 * R[:, 0] - R[:, 1], 0.5))


@pytest.mark.parametrize(("step", "kept"), [(500, 0.86302), (999, 0.28504)])
def test_noise_follows_the_schedule_and_its_seed(step, kept):
    pixels = torch.full((3, 200, 200), 2.0)
    noised = Noised(step, 0).change_pixels(pixels)
    assert Noised(step, 0).signal ** 0.5 == pytest.approx(kept, abs=1e-5)
    assert (noised.mean(), noised.std()) == pytest.approx((2 * kept, (1 - kept**2) ** 0.5), abs=0.01)
    assert [torch.equal(noised, Noised(step, seed).change_pixels(pixels)) for seed in (0, 1)] == [True, False]


def test_augmentations_are_seeded_varied_and_keep_the_size():
    photo = Image.fromarray(np.random.default_rng(0).integers(0, 255, (30, 40, 3), dtype=np.uint8))
    changed = [Augmented(seed).change_photo(photo) for seed in range(40)]
    assert {each.size for each in changed} == {photo.size}
    assert photo not in changed
    assert changed[7] == Augmented(7).change_photo(photo)
    flips = [
        photo.transpose(way) for way in (Image.Transpose.FLIP_LEFT_RIGHT, Image.Transpose.FLIP_TOP_BOTTOM)
    ]
    assert all(flip in changed for flip in flips)
    assert len({each.tobytes() for each in changed}) > 20


def test_ritual_needs_the_photos_and_the_same_processing():
    model, inputs = tiny.model("llava"), tiny.inputs("llava")
    with pytest.raises(InputError, match="`images=` and `preprocess=`"):
        Streams(model, RITUAL(), **inputs)
    raw = {
        "images": Image.new("RGB", (9, 9)),
        "preprocess": lambda _: {"pixel_values": torch.zeros(1, 3, 8, 8)},
    }
    with pytest.raises(InputError, match="must call the processor as you did"):
        Streams(model, RITUAL(), **raw, **inputs).layer_logits()


@pytest.mark.parametrize(
    ("family", "depth", "layers"),
    [
        ("llava", 24, (12, 14, 16, 18, 20, 22, 24)),
        ("instructblip", 39, (29, 31, 33, 35, 37, 39)),
        ("qwen2_5_vl", 32, (16, 19, 21, 24, 27, 29, 32)),
        ("gemma3", 2, (1, 2)),
    ],
)
def test_default_layers(family, depth, layers):
    resolved = VaLiD().resolve(Architecture(Tower("blocks", depth), depth, FAMILIES[family]))
    assert resolved == VaLiD(layers, 5, 1.0, 0.2, "prob", align=False)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_familys_default_is_the_papers_rule(family):
    architecture = Architecture(Tower("blocks", 12), 12, FAMILIES[family])
    assert VaLiD().resolve(architecture) == VaLiD(range(6, 13), 5, 1.0, 0.2, "prob", align=False)
    assert VaLiD(paper=True).resolve(architecture) == replace(VaLiD().resolve(architecture), paper=True)
    aligned = VaLiD([4, 6, 8], 5, 1.5, 0.1, "logit", align=True)
    assert aligned.resolve(architecture) == aligned


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: VaLiD([25]).resolve(ARCHITECTURE), r"layer 25 is out of range: .* layers 0 .* to 24"),
        (lambda: VaLiD([-1]).resolve(ARCHITECTURE), "layer -1 is out of range"),
        (lambda: VaLiD([]), "layers must be"),
        (lambda: VaLiD([1, 1]), "different numbers"),
        (lambda: VaLiD(k=2.5), "whole number"),
        (lambda: VaLiD(align="false"), "true or false"),
        (lambda: VaLiD(beta=2), "beta must be"),
        (lambda: VCD(noise_step=1000), "noise_step"),
        (lambda: RITUAL(weight=-1), "weight"),
        (lambda: M3ID(rate=-1), "rate"),
        (lambda: Chain(VaLiD(), M3ID()), "VaLiD and VCD"),
    ],
)
def test_bad_settings(make, message):
    with pytest.raises(InputError, match=message):
        make()


def test_settings_files(tmp_path):
    path, method = tmp_path / "settings.json", Chain(VaLiD([1, 2], align=True), VCD(seed=3))
    path.write_text(json.dumps({**FORMAT, "method": describe(method)}), encoding="utf-8-sig")
    assert load_settings(path) == method
    path.write_text(
        '{"format": "valid-settings", "version": 1, "method": {"name": "VaLiD", "layers": [3], "k": 2}}'
    )
    assert load_settings(path) == VaLiD([3], 2)
    for text in ("", "[]", "{}", path.read_text().replace("1", "2"), path.read_text().replace('"k"', '"kk"')):
        path.write_text(text)
        with pytest.raises(InputError, match="does not hold usable settings"):
            load_settings(path)
