"""Reads a model's yes or no from the logits of its first token."""

from functools import cached_property

import torch
from torch import Tensor

from valid_ext.errors import InputError
from valid_ext.hf.pipeline import Pipeline
from valid_ext.reasoning import final_answer


class YesOrNo:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline

    @cached_property
    def reasons(self) -> bool:
        """Whether the chat template starts the model's reply inside its reasoning."""
        return final_answer(self._pipeline.prompt("").rstrip()[-16:]) is None

    @cached_property
    def tokens(self) -> list[list[int]]:
        """Those that spell yes, and those that spell no. A vocabulary may have none."""
        tokenizer = self._pipeline.processor.tokenizer
        return [
            sorted(
                {
                    token
                    for form in (word, word.title(), word.upper())
                    for token in tokenizer.encode(form, add_special_tokens=False)
                    + tokenizer.encode(f" {form}", add_special_tokens=False)
                    if tokenizer.decode(token).strip().lower() == word
                }
            )
            for word in ("yes", "no")
        ]

    def require(self, purpose: str) -> None:
        if not all(self.tokens):
            raise InputError(f"{purpose} needs a model that has one token for yes and one for no")
        if self.reasons:
            raise InputError(
                f"{purpose} takes a reply's first token for its answer, but this model reasons first"
            )

    def likeliest(self, scores: Tensor) -> Tensor:
        """`[..., 2]`: the score of the likeliest token for yes, and of that for no."""
        return torch.stack([scores[..., tokens].amax(-1) for tokens in self.tokens], -1).float().cpu()
