"""A model with its processor, as the commands use them: photos and questions in, streams out."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, takewhile
from typing import Any, Self

import torch
from torch.nn.utils.rnn import pad_sequence

from valid_ext.errors import InputError
from valid_ext.hf.caches import shortest_window
from valid_ext.hf.generation import generate_from
from valid_ext.hf.literal import LiteralText
from valid_ext.hf.loading import first_line, load
from valid_ext.hf.prompts import TOKEN_TYPES
from valid_ext.hf.streams import Streams
from valid_ext.hf.tiling import set_splitting, splitting_options
from valid_ext.methods import Method
from valid_ext.vision.architecture import Architecture, Tower, find_architecture, language_model_of


@dataclass(frozen=True)
class Pipeline:
    model: Any
    processor: Any
    tower: Tower | None = None

    @classmethod
    def load(
        cls,
        name: str,
        *,
        device: str | None = None,
        dtype: str | None = None,
        image_splitting: bool = True,
        tower: Tower | None = None,
    ) -> Self:
        """From the hub or a folder. `device` may be "auto", to spread the model out."""
        model, processor = load(name, device, dtype)
        set_splitting(model, processor, image_splitting)
        find_architecture(model, tower)
        return cls(model, processor, tower)

    @property
    def dtype(self) -> Any:
        return language_model_of(self.model).dtype  # InstructBLIP's first weight is always float32

    @cached_property
    def architecture(self) -> Architecture:
        return find_architecture(self.model, self.tower)

    def fingerprint(self) -> str:
        """A hash of a sample of every weight, which tells a retrained checkpoint from its namesake."""
        digest = hashlib.sha256()
        for weight in self.model.parameters():
            if not weight.is_meta:  # offloaded
                digest.update(
                    weight.detach().flatten()[:: weight.numel() // 64 + 1].float().cpu().numpy().tobytes()
                )
        return digest.hexdigest()[:16]

    @cached_property
    def _literal(self) -> LiteralText:
        return LiteralText(self.processor)

    def prompt(self, question: str) -> str:
        question = self._literal.escape(question)
        if not self.processor.chat_template:  # InstructBLIP and PaliGemma take the bare question
            return question
        message = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}
        return str(self.processor.apply_chat_template([message], add_generation_prompt=True))

    def inputs(self, photos: Sequence[Any], questions: Sequence[str]) -> dict[str, Any]:
        """The model's inputs for a photo and a question in each row. A question stays text, whatever control
        tokens it spells. Raises InputError for what the model cannot take."""
        prompts = [self.prompt(question) for question in questions]
        options = splitting_options(self.processor)
        if (bos := self.processor.tokenizer.bos_token) and prompts[0].startswith(bos):
            options["add_special_tokens"] = False
        rows = [[photo] for photo in photos] if self.processor.chat_template else list(photos)
        processor = self._literal.processor_for(prompts)
        try:
            batch = processor(images=rows, text=prompts, padding=True, return_tensors="pt", **options)
        except Exception as error:  # each processor and image library has its own types
            sizes = ", ".join(dict.fromkeys(f"{photo.width} x {photo.height}" for photo in photos))
            raise InputError(
                f"the model cannot take this question or photo ({sizes} pixels): {first_line(error)}"
            ) from None
        batch.pop("labels", None)
        self._check_size(batch)
        return dict(batch.to(self.model.device, self.dtype))

    def _check_size(self, batch: Any) -> None:
        config = self.model.config
        # Its forward fails on a photo that is a single token.
        if config.model_type == "mistral3" and (batch["input_ids"] == config.image_token_id).sum(1).min() < 2:
            raise InputError("the photo is too small for this model, which needs two patches of it or more")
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

        def start(photos: Sequence[Any], texts: Sequence[str], inputs: dict[str, Any]) -> Streams:
            raw: dict[str, Any] = {
                "images": photos,
                "preprocess": lambda changed: self.inputs(changed, texts),
            }
            return Streams(self.model, method, tower=self.tower, **raw, **options, **inputs)

        distinct = list({id(photo): photo for photo in photos}.values())
        if len(distinct) < len(photos) and self.architecture.family.causal:
            prompts = [self.prompt(question) for question in questions]
            tokenizer = self._literal.processor_for(prompts).tokenizer
            tokens = tokenizer(prompts, add_special_tokens=False).input_ids
            common = sum(1 for _ in takewhile(lambda ids: len(set(ids)) == 1, zip(*tokens, strict=False)))
            common = min(common, min(map(len, tokens)) - 1)  # each row keeps a token of its own
            ends = [torch.tensor(ids[common:]) for ids in tokens]
            texts = [questions[0]] * len(distinct)
            inputs = self.inputs(distinct, texts)
            cut = inputs["input_ids"].shape[1] - len(ends[0])
            # Past a sliding window, padding between the two parts would have them both read again.
            window = shortest_window(self.model.config)
            fits = cut + max(map(len, ends)) + new_tokens <= window or len(set(map(len, ends))) == 1
            if fits and (inputs["input_ids"][:, cut:].cpu() == ends[0]).all():
                inputs |= {
                    n: inputs[n][:, :cut]
                    for n in ("input_ids", "attention_mask", *TOKEN_TYPES)
                    if n in inputs
                }
                rows = {id(photo): row for row, photo in enumerate(distinct)}
                streams = start(distinct, texts, inputs).fork([rows[id(photo)] for photo in photos])
                masks = [torch.ones_like(end) for end in ends]
                streams.append(
                    *(pad_sequence(part, batch_first=True, padding_side="left") for part in (ends, masks))
                )
                return streams
        return start(photos, questions, self.inputs(photos, questions))

    def answers(self, streams: Streams, *, keep: Sequence[str] = (), **settings: Any) -> list[str]:
        """Each row's generated text, with no special tokens but those to `keep`.

        `settings` are those of `generate_from`.
        """
        start = 0 if streams.runner.config.is_encoder_decoder else streams.text()["input_ids"].shape[1]
        tokenizer = self.processor.tokenizer
        ids = {tokenizer.convert_tokens_to_ids(token): token for token in keep}
        kept = {i: token for i, token in ids.items() if i not in (None, tokenizer.unk_token_id)}

        def text(tokens: list[int]) -> str:
            return "".join(
                mark or tokenizer.decode(list(run), skip_special_tokens=True)
                for mark, run in groupby(tokens, kept.get)
            )

        return [text(row).strip() for row in generate_from(streams, **settings)[:, start:].tolist()]
