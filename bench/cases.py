"""The op benchmark's inputs."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
HEADLINE = "contested, L >= 5"


@dataclass(frozen=True)
class Case:
    batch: int
    layers: int
    vocab: int
    dtype: torch.dtype
    space: str = "prob"
    kind: str = "contested"  # or "decided", "real", "beta 0", "flat"
    strided: bool = False  # the last position of [L, B, 2, V]
    one_thread: bool = False
    relatives: bool = False  # also time the op's relatives and the fallback

    def __str__(self) -> str:
        flags = [name.replace("_", " ") for name in ("strided", "one_thread") if getattr(self, name)]
        dtype = {F32: "fp32", BF16: "bf16", F16: "fp16"}[self.dtype]
        return " ".join([f"{self.batch}x{self.layers}x{self.vocab}", dtype, self.space, *flags])

    @property
    def group(self) -> str:
        return HEADLINE if self.kind == "contested" and self.layers >= 5 else self.kind

    @property
    def rule(self) -> tuple[int, float, float, str]:
        return 5, 1.0, 0.0 if self.kind == "beta 0" else 0.2, self.space

    @property
    def bytes_moved(self) -> int:
        return self.batch * self.vocab * ((self.layers + 1) * self.dtype.itemsize + 4)

    def inputs(self, device: str) -> tuple[Tensor, Tensor]:
        torch.manual_seed(0)
        if self.kind == "real":
            logits, layers = (t[: self.batch].to(device, self.dtype) for t in recorded_logits())
            return logits, layers
        logits = torch.randn(self.batch, self.vocab, device=device) * (0.1 if self.kind == "flat" else 2)
        if self.kind != "flat":
            rivals = torch.randint(
                self.vocab, (self.batch, 1 if self.kind == "decided" else 6), device=device
            )
            logits.scatter_(1, rivals, 15 + torch.rand(rivals.shape, device=device))
        layers = torch.empty(self.batch, self.layers, self.vocab, dtype=self.dtype, device=device)
        if self.strided:
            layers = layers.new_empty(self.layers, self.batch, 2, self.vocab)[:, :, -1].transpose(0, 1)
        for i in range(self.layers):
            layers[:, i] = logits * (0.95 - 0.3 * i / self.layers) + 0.1 * torch.randn_like(logits)
        return logits.to(self.dtype), layers


@functools.cache
def recorded_logits() -> tuple[Tensor, Tensor]:
    """The 48 steps of SmolVLM-256M's caption of a photo, as one batch with 7 candidates."""
    import skimage.data
    from PIL import Image

    import valid_ext
    from valid_ext.hf.pipeline import Pipeline

    pipeline = Pipeline.load("HuggingFaceTB/SmolVLM-256M-Instruct", device="cpu", image_splitting=False)
    inputs = pipeline.inputs([Image.fromarray(skimage.data.astronaut())], ["Describe this image in detail."])
    streams = valid_ext.Streams(pipeline.model, valid_ext.VaLiD(paper=True), policy="joint", **inputs)
    steps = [streams.step()]
    while len(steps) < 48:
        steps.append(streams.step(steps[-1][0].argmax(-1)))
    logits, layers = zip(*steps, strict=True)
    return torch.cat(logits), torch.cat(layers)


CASES = [
    Case(1, 7, 32_064, F32, relatives=True),
    Case(1, 7, 32_064, BF16),
    Case(1, 5, 49_280, F16, "logit", relatives=True),
    Case(1, 5, 152_064, BF16),
    Case(1, 7, 262_208, BF16, "logit"),
    Case(1, 24, 32_064, F16),
    Case(3, 6, 50_257, F32, "logit"),
    Case(4, 12, 152_064, F16),
    Case(8, 7, 49_280, BF16, strided=True),
    Case(8, 24, 262_208, BF16),
    Case(16, 7, 32_064, F32),
    Case(160, 7, 32_064, F32),
    Case(32, 5, 152_064, BF16, relatives=True),
    Case(64, 7, 49_280, F32, "logit", strided=True),
    Case(256, 7, 32_064, BF16, "logit"),
    Case(1, 7, 32_064, F32, one_thread=True),
    Case(16, 5, 152_064, BF16, "logit", one_thread=True),
    Case(1, 1, 32_064, F32, "logit"),
    Case(64, 1, 152_064, BF16, "logit"),
    Case(8, 2, 262_208, F16),
    Case(1, 7, 32_064, F32, kind="beta 0"),
    Case(1, 1, 49_280, BF16, "logit", kind="beta 0"),
    Case(16, 7, 152_064, BF16, "logit", kind="beta 0"),
    Case(8, 5, 49_280, F16, kind="flat"),
    Case(4, 7, 49_280, BF16, "logit", kind="real"),
    Case(48, 7, 49_280, BF16, kind="real"),
    Case(16, 7, 32_064, F32, kind="decided"),
]
GPU_CASES = [case for case in CASES if not case.one_thread]
GPU_CASES += [Case(1, 7, 152_064, BF16), Case(256, 7, 152_064, BF16)]
REHEARSAL_CASES = [Case(2, 5, 3000, BF16, strided=True, relatives=True)]
