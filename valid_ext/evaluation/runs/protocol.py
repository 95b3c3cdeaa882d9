"""How a benchmark's questions are put to a model: our own way, or that of the VaLiD paper's authors."""

import copy
import re
from dataclasses import dataclass, replace
from typing import Any

from PIL import Image

from valid_ext.hf.pipeline import Pipeline

PAPER_SUFFIX = "Please answer this question with one word."
_INSTRUCTION = re.compile(r"\s*Please answer yes or no\.?\s*$", re.IGNORECASE)  # MME's
_LLAVA_TEMPLATE = (
    "A chat between a curious human and an artificial intelligence assistant. The assistant gives helpful, "
    "detailed, and polite answers to the human's questions. USER: "
    "{% for part in messages[-1].content %}{{ part.text if 'text' in part else '<image>\\n' }}{% endfor %}"
    " ASSISTANT:"
)


@dataclass(frozen=True)
class Protocol:
    paper_model: str | None = None  # the paper's name for the model whose prompt and sampling these are
    top_k: int = 50  # when sampling; 0 keeps every token
    min_new_tokens: int | None = None
    max_new_tokens: int | None = None
    squash: int | None = None  # the side of a square that each photo is first resized to
    drops_instruction: bool = False

    def question(self, text: str) -> str:
        return _INSTRUCTION.sub("", text) if self.drops_instruction else text

    def photo(self, photo: Image.Image) -> Image.Image:
        return photo.resize((self.squash, self.squash), Image.Resampling.BICUBIC) if self.squash else photo

    def settings(self, sample: bool) -> dict[str, Any]:
        """For `generate`."""
        sampling = {"do_sample": True, "temperature": 1.0, "top_k": self.top_k} if sample else {}
        return sampling | ({"min_new_tokens": self.min_new_tokens} if self.min_new_tokens else {})

    def record(self) -> dict[str, Any]:
        """For a run folder. The model's name stands for its prompt and sampling."""
        names = ("paper_model", "squash", "drops_instruction")
        return {name: value for name in names if (value := getattr(self, name))}


def paper_protocol(
    pipeline: Pipeline, *, squash: bool = True, drops_instruction: bool = False
) -> tuple[Pipeline, Protocol]:
    """The pipeline with the authors' prompt, and the rest of their way. Another model keeps its own."""
    config, prompt = pipeline.model.config, pipeline.prompt("?")
    protocol = Protocol()
    if config.model_type == "llava" and prompt.startswith("USER:") and prompt.rstrip().endswith("ASSISTANT:"):
        pipeline = replace(pipeline, processor=copy.copy(pipeline.processor))
        pipeline.processor.chat_template = _LLAVA_TEMPLATE
        protocol = Protocol("LLaVA-1.5-7B", max_new_tokens=1024, squash=224 if squash else None)
    elif config.model_type == "instructblip" and config.text_config.model_type == "llama":
        protocol = Protocol("InstructBLIP-7B", max_new_tokens=256)
    elif config.model_type == "qwen_vl" and prompt.endswith(" Answer:"):  # the base model, and not Chat
        protocol = Protocol("Qwen-VL-7B", top_k=0, min_new_tokens=1, max_new_tokens=20)
    return pipeline, replace(protocol, drops_instruction=drops_instruction)
