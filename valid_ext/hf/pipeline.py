"""A model with its processor, as the commands use them: photos and questions in, streams out."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, Self

import torch

from valid_ext.errors import InputError
from valid_ext.hf.caches import shortest_window
from valid_ext.hf.generation import generate_from
from valid_ext.hf.image_tokens import require_within_cap
from valid_ext.hf.literal import LiteralText
from valid_ext.hf.loading import first_line, load
from valid_ext.hf.prompts import TOKEN_TYPES
from valid_ext.hf.streams import Streams
from valid_ext.hf.templates import Message, question_messages, render
from valid_ext.hf.tiling import splitting_options
from valid_ext.hf.transcript import as_batch, common_start
from valid_ext.methods import Method
from valid_ext.vision.architecture import Architecture, Tower, find_architecture, language_model_of


@dataclass(frozen=True)
class Pipeline:
    model: Any
    processor: Any
    tower: Tower | None = None
    system: str | None = None  # a system prompt, to go before each question
    max_image_tokens: int | None = None  # the cap that the processor was loaded with

    @classmethod
    def load(
        cls,
        name: str,
        *,
        device: str | None = None,
        dtype: str | None = None,
        image_splitting: bool = True,
        max_image_tokens: int | None = None,
        tower: Tower | None = None,
    ) -> Self:
        """From the hub or a folder. `device` may be "auto", to spread the model out."""
        model, processor = load(
            name,
            device=device,
            dtype=dtype,
            image_splitting=image_splitting,
            max_image_tokens=max_image_tokens,
        )
        find_architecture(model, tower)
        return cls(model, processor, tower, max_image_tokens=max_image_tokens)

    @property
    def dtype(self) -> Any:
        return language_model_of(self.model).dtype  # InstructBLIP's first weight is always float32

    @cached_property
    def architecture(self) -> Architecture:
        return find_architecture(self.model, self.tower)

    @cached_property
    def _literal(self) -> LiteralText:
        return LiteralText(self.processor)

    def prompt(self, question: str, photos: int = 1) -> str:
        return self.render(question_messages(question, photos, self.system))

    def render(self, messages: Sequence[Message]) -> str:
        """The prompt for these messages. Their text stays text, whatever control tokens it spells."""

        def escaped(part: dict[str, Any]) -> dict[str, Any]:
            return part | {"text": self._literal.escape(part["text"])} if "text" in part else part

        return render(
            self.processor, [each | {"content": list(map(escaped, each["content"]))} for each in messages]
        )

    def inputs(self, photos: Sequence[Any], questions: Sequence[str]) -> dict[str, Any]:
        """The model's inputs for a question in each row, with a photo or a list of them."""
        rows = _as_rows(photos)
        return self.encode(
            rows, [self.prompt(text, len(row)) for row, text in zip(rows, questions, strict=True)]
        )

    def encode(self, rows: Sequence[Sequence[Any]], prompts: list[str]) -> dict[str, Any]:
        """The inputs for each row's photos and prompt. Raises InputError for what the model cannot take."""
        photos = [photo for row in rows for photo in row]
        options = splitting_options(self.processor)
        if (bos := self.processor.tokenizer.bos_token) and prompts[0].startswith(bos):
            options["add_special_tokens"] = False
        images = (list(map(list, rows)) if self.processor.chat_template else photos) if photos else None
        processor = self._literal.processor_for(prompts)
        try:
            batch = processor(images=images, text=prompts, padding=True, return_tensors="pt", **options)
        except Exception as error:  # each processor and image library has its own types
            sizes = ", ".join(dict.fromkeys(f"{photo.width} x {photo.height}" for photo in photos))
            raise InputError(
                f"the model cannot take this question or photo ({sizes} pixels): {first_line(error)}"
            ) from None
        batch.pop("labels", None)
        self._check_size(batch)
        if photos and self.max_image_tokens:
            require_within_cap(
                self.model.config, batch["input_ids"], list(map(len, rows)), self.max_image_tokens
            )
        return dict(batch.to(self.model.device, self.dtype))

    def _check_size(self, batch: Any) -> None:
        config = self.model.config
        # Its forward fails on a photo that is a single token.
        if config.model_type == "mistral3" and (batch["input_ids"] == config.image_token_id).sum(1).min() < 2:
            raise InputError("the photo is too small for this model, which needs two patches of it or more")
        # LFM2-VL's processor may drop the patches of a thin photo that it has no room for.
        if (
            "spatial_shapes" in batch
            and (batch["spatial_shapes"].prod(1) > batch["pixel_attention_mask"].sum(1)).any()
        ):
            raise InputError("the photo is too thin for this model")
        readers = {
            "input_ids": config.get_text_config(),
            "qformer_input_ids": getattr(config, "qformer_config", None),
        }
        for name, reader in readers.items():
            limit = getattr(reader, "max_position_embeddings", None)
            if limit and name in batch and (length := batch[name].shape[1]) > limit:
                raise InputError(f"the prompt takes {length} tokens, and the model reads at most {limit}")

    def streams(
        self,
        method: Method,
        photos: Sequence[Any],
        questions: Sequence[str],
        new_tokens: int = 0,
        **options: Any,
    ) -> Streams:
        """A row for each question, to generate up to `new_tokens`. Rows that have the same photo object share
        its vision pass and, where that is sound, the start of their prompt."""
        repeats = len({id(photo) for photo in photos}) < len(photos)
        may_share = repeats and self.architecture.family.causal and not method.row_counts()
        if may_share and (shared := self._sharing_streams(method, photos, questions, new_tokens, options)):
            return shared
        return self._start(method, photos, questions, self.inputs(photos, questions), options)

    def _start(
        self,
        method: Method,
        photos: Sequence[Any],
        questions: Sequence[str],
        inputs: dict[str, Any],
        options: dict[str, Any],
    ) -> Streams:
        return Streams(
            self.model,
            method,
            tower=self.tower,
            processor=self.processor,
            images=photos,
            preprocess=lambda changed: self.inputs(changed, questions),
            **options,
            **inputs,
        )

    def _sharing_streams(
        self,
        method: Method,
        photos: Sequence[Any],
        questions: Sequence[str],
        new_tokens: int,
        options: dict[str, Any],
    ) -> Streams | None:
        """Read each photo and the prompts' common start once. None where that is not sound."""
        distinct = list({id(photo): photo for photo in photos}.values())
        prompts = [self.prompt(text, len(row)) for row, text in zip(_as_rows(photos), questions, strict=True)]
        tokens = self._literal.processor_for(prompts).tokenizer(prompts, add_special_tokens=False).input_ids
        common = min(common_start(tokens[0], row) for row in tokens)  # each row keeps a token of its own
        ends = [torch.tensor(ids[common:]) for ids in tokens]
        texts = [questions[0]] * len(distinct)
        inputs = self.inputs(distinct, texts)
        cut = inputs["input_ids"].shape[1] - len(ends[0])
        # Past a sliding window, padding between the two parts would have them both read again.
        fits = cut + max(map(len, ends)) + new_tokens <= shortest_window(self.model.config)
        alike = len(set(map(len, _as_rows(photos)))) == 1 and (fits or len(set(map(len, ends))) == 1)
        if not alike or not (inputs["input_ids"][:, cut:].cpu() == ends[0]).all():
            return None
        inputs |= {
            n: inputs[n][:, :cut] for n in ("input_ids", "attention_mask", *TOKEN_TYPES) if n in inputs
        }
        rows = {id(photo): row for row, photo in enumerate(distinct)}
        streams = self._start(method, distinct, texts, inputs, options)
        streams.select([rows[id(photo)] for photo in photos])
        streams.append(*as_batch(ends))
        return streams

    def answers(self, streams: Streams, *, keep: Sequence[str] = (), **settings: Any) -> list[str]:
        """Each row's generated text, with no special tokens but those to `keep`.

        `settings` are those of `generate_from`.
        """
        start = streams.answer_start
        tokenizer = self.processor.tokenizer
        ids = {tokenizer.convert_tokens_to_ids(token): token for token in keep}
        kept = {i: token for i, token in ids.items() if i not in (None, tokenizer.unk_token_id)}

        def text(tokens: list[int]) -> str:
            return "".join(
                mark or tokenizer.decode(list(run), skip_special_tokens=True)
                for mark, run in groupby(tokens, kept.get)
            )

        return [text(row).strip() for row in generate_from(streams, **settings)[:, start:].tolist()]


def _as_rows(photos: Sequence[Any]) -> list[Sequence[Any]]:
    return [each if isinstance(each, list | tuple) else [each] for each in photos]
