"""Qwen-VL's tokenizer, prompts and pixels."""

import base64
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import BatchFeature, CLIPImageProcessorPil, PreTrainedTokenizerFast, ProcessorMixin
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.image_utils import make_flat_list_of_images

END = "<|endoftext|>"
TURN_MARKS = ("<|im_start|>", "<|im_end|>")
IMAGE_MARKS = {"vision_start_token": "<img>", "vision_end_token": "</img>", "image_token": "<imgpad>"}
_BOX_MARKS = ("<ref>", "</ref>", "<box>", "</box>", "<quad>", "</quad>")  # part of an answer's text
_ADDED = (END, *TURN_MARKS, *(f"<|extra_{i}|>" for i in range(205)), *_BOX_MARKS, *IMAGE_MARKS.values())
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)

_BASE_TEMPLATE = r"""
{%- for message in messages -%}
  {{- ' ' if message.role == 'assistant' else '' -}}
  {%- for part in ([{'text': message.content}] if message.content is string else message.content) -%}
    {{- part.text if 'text' in part else '<img><imgpad></img>' -}}
  {%- endfor -%}
  {{- ' Answer:' if message.role == 'user' else '\n' -}}
{%- endfor -%}"""
_CHAT_TEMPLATE = r"""
{%- if messages[0].role != 'system' -%}
  {{- '<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n' -}}
{%- endif -%}
{%- for message in messages -%}
  {%- set seen = namespace(photos=0) -%}
  {{- '<|im_start|>' ~ message.role ~ '\n' -}}
  {%- for part in ([{'text': message.content}] if message.content is string else message.content) -%}
    {%- set seen.photos = seen.photos + ('text' not in part) -%}
    {{- part.text if 'text' in part else 'Picture ' ~ seen.photos ~ ': <img><imgpad></img>\n' -}}
  {%- endfor -%}
  {{- '<|im_end|>\n' -}}
{%- endfor -%}
{{- '<|im_start|>assistant\n' if add_generation_prompt else '' -}}"""


class QwenVLProcessor(ProcessorMixin):
    """A prompt marks each photo as `<img><imgpad></img>`, and the photos are passed as `images`."""

    def __init__(
        self, image_processor: Any, tokenizer: Any, image_seq_length: int = 256, chat_template: Any = None
    ) -> None:
        self.image_token, self.image_seq_length = tokenizer.image_token, image_seq_length
        # Whichever back end was loaded, since torchvision's bicubic filter is not quite PIL's.
        image_processor = CLIPImageProcessorPil.from_dict(image_processor.to_dict())
        super().__init__(image_processor, tokenizer, chat_template=chat_template)

    def __call__(
        self, images: Any = None, text: Any = None, return_tensors: str | None = None, **named: Any
    ) -> BatchFeature:
        texts = [text] if isinstance(text, str) else text
        photos = [] if images is None else make_flat_list_of_images(images)
        if (marked := sum(each.count(self.image_token) for each in texts)) != len(photos):
            raise ValueError(f"the text marks {marked} photos, and {len(photos)} are given")
        whole = [each.replace(self.image_token, self.image_token * self.image_seq_length) for each in texts]
        pixels = self.image_processor(photos, return_tensors=return_tensors) if photos else {}
        tokens = self.tokenizer(whole, **named | {"return_token_type_ids": False})
        return BatchFeature({**tokens, **pixels}, return_tensors)


def build_processor(ranks: Path, vision_config: Any, chat: bool) -> QwenVLProcessor:
    """From the file `qwen.tiktoken`."""
    square = dict.fromkeys(("height", "width"), vision_config.image_size)
    images = CLIPImageProcessorPil(size=square, do_center_crop=False)  # with CLIP's mean and deviation
    template = _CHAT_TEMPLATE if chat else _BASE_TEMPLATE
    return QwenVLProcessor(images, _tokenizer(ranks), vision_config.n_queries, template)


def _tokenizer(path: Path) -> Any:
    letters, fields = bytes_to_unicode(), path.read_text(encoding="utf-8-sig").split()
    ranks = {
        base64.b64decode(token, validate=True).decode("latin-1").translate(letters): int(rank)
        for token, rank in zip(fields[::2], fields[1::2], strict=True)
    }
    # tiktoken joins whichever neighbours make the token of lowest rank, however that token is cut.
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    core = Tokenizer(models.BPE(ranks, merges, ignore_merges=True))
    core.normalizer, core.decoder = normalizers.NFC(), decoders.ByteLevel()
    core.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_WORDS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    core.add_tokens([AddedToken(each, special=each not in _BOX_MARKS, normalized=False) for each in _ADDED])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=END, pad_token=END, extra_special_tokens=dict(IMAGE_MARKS)
    )
