"""The text of each row: its prompt, and the tokens after it. Every stream of the row reads the same."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from valid_ext.errors import InputError
from valid_ext.hf.prompts import pad_left


@dataclass
class Transcript:
    """No tensor or list of it is changed in place, so a shallow copy is independent."""

    prompt_ids: Tensor  # [prompts, columns]
    prompt_mask: Tensor
    pad: int

    def __post_init__(self) -> None:
        self.origins = list(range(len(self.prompt_ids)))  # each row's prompt
        self.tokens, self.mask = self.prompt_ids[:, :0], self.prompt_mask[:, :0]  # [rows, count]
        self.padded = 0  # the count of tokens when some were last padding
        self.spare = 0  # how many more columns there are than `whole` gives

    def __len__(self) -> int:
        return self.tokens.shape[1]

    @property
    def at_prompt_end(self) -> bool:
        return not len(self)

    @property
    def answer_start(self) -> int:
        """The column of `generate`'s output at which new tokens would start."""
        return self.prompt_ids.shape[1] + len(self) - self.spare

    def start_answer_at(self, column: int) -> None:
        """Have `whole` give so many columns, by adding or dropping padding."""
        self.spare += self.answer_start - column

    def for_generate(self) -> dict[str, Tensor]:
        return self.whole()

    def prompts(self) -> dict[str, Tensor]:
        return {"input_ids": self.prompt_ids[self.origins], "attention_mask": self.prompt_mask[self.origins]}

    def whole(self) -> dict[str, Tensor]:
        """Each row's prompt and tokens, with the padding on the left."""
        ids, mask = self.prompts().values()
        ids, mask = torch.cat([ids, self.tokens], 1), torch.cat([mask, self.mask], 1)
        if self.padded:
            ids, mask = pad_left({"ids": ids, "mask": mask}, mask).values()
        trim = torch.nn.functional.pad
        return {
            "input_ids": trim(ids, (-self.spare, 0), value=self.pad),
            "attention_mask": trim(mask, (-self.spare, 0)),
        }

    def tidy(self, tokens: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """As `[rows, count]` with the padding on the left, and with a mask only if there is padding."""
        tokens = (tokens[:, None] if tokens.ndim == 1 else tokens).to(self.tokens)
        if len(tokens) != len(self.origins):
            raise InputError(f"tokens must have {len(self.origins)} rows, not {len(tokens)}")
        if mask is None or mask.all():
            return tokens, None
        mask = mask.reshape(tokens.shape).to(self.mask)
        if not mask.any(1).all():
            raise InputError("`mask` must keep at least one token in each row")
        tokens, mask = pad_left(
            {"tokens": tokens.masked_fill(mask == 0, self.pad), "mask": mask}, mask
        ).values()
        return tokens, mask

    def add(self, tokens: Tensor, mask: Tensor | None) -> None:
        """Of what `tidy` returns."""
        self.tokens = torch.cat([self.tokens, tokens], 1)
        self.mask = torch.cat([self.mask, self.mask.new_ones(tokens.shape) if mask is None else mask], 1)
        if mask is not None:
            self.padded = len(self)

    def keep(self, counts: Tensor) -> None:
        """Keep the first so many real tokens of each row."""
        mask = self.mask * (self.mask.cumsum(1) <= counts[:, None])
        length = int(mask.any(0).flip(0).cumsum(0).count_nonzero())
        self.mask = mask[:, :length]
        self.tokens = self.tokens[:, :length].masked_fill(self.mask == 0, self.pad)
        self.padded = 0 if self.mask.all() else length

    def close_gaps(self) -> bool:
        """Move any padding among the tokens that the model could not skip. True if columns have moved."""
        return False

    def follow(self, rows: Tensor) -> None:
        """As `select`, where each row keeps its prompt."""
        self.tokens, self.mask = (t.index_select(0, rows.to(t.device)) for t in (self.tokens, self.mask))

    def select(self, rows: list[int]) -> None:
        self.origins = [self.origins[row] for row in rows]
        self.tokens, self.mask = self.tokens[rows], self.mask[rows]


class DecoderTranscript(Transcript):
    """For a T5, whose encoder reads the prompt. The tokens are its decoder's, and open with a start token."""

    @property
    def at_prompt_end(self) -> bool:
        return len(self) == 1

    @property
    def answer_start(self) -> int:
        return 1

    def start_answer_at(self, column: int) -> None:
        """The output holds no prompt to pad."""

    def for_generate(self) -> dict[str, Tensor]:
        return self.prompts()

    def close_gaps(self) -> bool:
        """A T5 takes distances from columns, so its padding goes first."""
        if not self.padded or self.mask.diff().ge(0).all():
            return False
        self.tokens, self.mask = pad_left({"tokens": self.tokens, "mask": self.mask}, self.mask).values()
        return True


def new_transcript(language_model: Any, ids: Tensor, mask: Tensor) -> Transcript:
    config = language_model.generation_config
    pad = max(config.pad_token_id or 0, 0)
    if not language_model.config.is_encoder_decoder:
        return Transcript(ids, mask, pad)
    start = config.decoder_start_token_id
    start = language_model.config.decoder_start_token_id if start is None else start
    transcript = DecoderTranscript(ids, mask, pad)
    transcript.add(ids.new_full((len(ids), 1), start), None)
    return transcript


def as_batch(rows: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Rows of tokens of any lengths, padded on the right, and their mask."""
    return pad_sequence(rows, True), pad_sequence([torch.ones_like(row) for row in rows], True)


def real_tokens(ids: Tensor, mask: Tensor) -> list[list[int]]:
    return [row[kept != 0].tolist() for row, kept in zip(ids, mask, strict=True)]


def common_start(first: list[int], second: list[int]) -> int:
    """How many tokens of `first` can stay if it is to become `second`, whose last token is read afresh."""
    pairs = zip(first, second[:-1], strict=False)
    return next((i for i, (a, b) in enumerate(pairs) if a != b), min(len(first), len(second) - 1))
