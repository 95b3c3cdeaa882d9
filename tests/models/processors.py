"""Each family's real processor class, at the tiny models' sizes and with a vocabulary of a few words."""

import numpy as np
import tokenizers
import transformers as tf
from PIL import Image

from tests.models import tiny
from valid_ext.hf.pipeline import Pipeline
from valid_ext.qwen_vl import QwenVLProcessor

WORDS = "is there a an in the image ? . answer or describe this dog cat car hot person user : <unk>".split()  # noqa: SIM905
ANSWERS = ["Yes", "No", "yes", "no"]
_SQUARE = {"height": 16, "width": 16}
_CLIP = {"size": {"shortest_edge": 16}, "crop_size": _SQUARE}
_PINS = {"image_grid_pinpoints": [[16, 32], [32, 16], [32, 32]]}
_QWEN = {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 1024}}
_SMOL = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}, "do_image_splitting": False}
_LLAVA = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}


def _tokenizer(image="<image>", start="<start>", end="<end>", video="<video>", **named):
    # Most ids spell an answer, so that a random model gives readable ones.
    tokens = ["<pad>", "<s>", "</s>", *WORDS, *ANSWERS]
    tokens += [ANSWERS[i % 2] + "." * (i // 2 + 1) for i in range(tiny.IMAGE - len(tokens))]
    special = [
        image,
        start,
        end,
        video,
        "<fake_token_around_image>",
        "<global-img>",
        "<end_of_utterance>",
    ]
    vocabulary = {
        token: i for i, token in enumerate([*tokens, *special, "[IMG_BREAK]", "[IMG_END]", "$x_<b>[/]$"])
    }
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    core.normalizer = tokenizers.normalizers.Lowercase()
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    core.add_special_tokens([*special, "[IMG_BREAK]", "[IMG_END]"])
    marks = {
        name: token for name, token in {"image_token": image, "video_token": video, **named}.items() if token
    }
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        extra_special_tokens=marks,
        padding_side="left",
    )


def _template(mark="<image>"):
    parts = "{% for p in m.content %}{{ p.text if p.type == 'text' else '" + mark + "' }} {% endfor %}"
    turn = "{{ 'answer' if m.role == 'assistant' else 'user' }} : " + parts
    return {"chat_template": "<s>{% for m in messages %}" + turn + "{% endfor %}answer :"}


def _qwen(kind):
    video = tf.Qwen3VLVideoProcessor() if kind is tf.Qwen3VLProcessor else tf.Qwen2VLVideoProcessor()
    tokenizer = _tokenizer(vision_start_token="<start>", vision_end_token="<end>")
    return kind(tf.Qwen2VLImageProcessor(**_QWEN), tokenizer, video, **_template("<start><image><end>"))


def _blip():
    images = tf.BlipImageProcessor(size=_SQUARE)
    return tf.InstructBlipProcessor(images, _tokenizer(image_token=None), _tokenizer(), num_query_tokens=3)


def _llava():
    return tf.LlavaProcessor(tf.CLIPImageProcessor(**_CLIP), _tokenizer(), **_LLAVA, **_template())


def _paligemma():
    images = tf.SiglipImageProcessor(size=_SQUARE)
    images.image_seq_length = 16
    return tf.PaliGemmaProcessor(images, _tokenizer())


def _glm():
    images = tf.Glm4vImageProcessor(patch_size=4, size={"shortest_edge": 512, "longest_edge": 2048})
    return tf.Glm4vProcessor(
        images, _tokenizer(), tf.Glm4vVideoProcessor(), **_template("<start><image><end>")
    )


def _gemma_tokenizer():
    sound = {"audio_token": "<global-img>", "boa_token": "[IMG_BREAK]", "eoa_token": "[IMG_END]"}
    return _tokenizer(boi_token="<start>", eoi_token="<end>", **sound)


def _llama4():
    tokenizer = _tokenizer(
        "<|patch|>", "<|image_start|>", "<|image_end|>", video="<|image|>", image_token=None
    )
    images = tf.Llama4ImageProcessor(size=_SQUARE, max_patches=2)
    return tf.Llama4Processor(images, tokenizer, patch_size=4, **_template("<|image|>"))


PROCESSORS = {
    "qwen_vl": lambda: QwenVLProcessor(
        tf.CLIPImageProcessor(size=_SQUARE, do_center_crop=False),
        _tokenizer(),
        4,
        **_template("<start><image><end>"),
    ),
    **dict.fromkeys(("qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), lambda: _qwen(tf.Qwen3VLProcessor)),
    "glm4v": _glm,
    "glm4v_moe": _glm,
    "gemma4": lambda: tf.Gemma4Processor(
        tf.Gemma4AudioFeatureExtractor(),
        tf.Gemma4ImageProcessor(patch_size=4, pooling_kernel_size=2, max_soft_tokens=70),
        _gemma_tokenizer(),
        tf.Gemma4VideoProcessor(),
        **_template(),
    ),
    "gemma3n": lambda: tf.Gemma3nProcessor(
        tf.Gemma3nAudioFeatureExtractor(),
        tf.SiglipImageProcessor(size={"height": 64, "width": 64}),
        _gemma_tokenizer(),
        image_seq_length=4,
        **_template(),
    ),
    "lfm2_vl": lambda: tf.Lfm2VlProcessor(
        tf.Lfm2VlImageProcessor(
            encoder_patch_size=4, tile_size=16, min_image_tokens=2, max_image_tokens=12, max_tiles=4
        ),
        _tokenizer(image_start_token="<start>", image_end_token="<end>"),
        **_template(),
    ),
    "llama4": _llama4,
    "llava": _llava,
    "llava_two_layers": _llava,
    "vipllava": _llava,
    "llava_next": lambda: tf.LlavaNextProcessor(
        tf.LlavaNextImageProcessor(**_CLIP, **_PINS), _tokenizer(), **_LLAVA, **_template()
    ),
    "llava_onevision": lambda: tf.LlavaOnevisionProcessor(
        tf.LlavaOnevisionImageProcessor(size=_SQUARE, **_PINS),
        _tokenizer(),
        tf.LlavaOnevisionVideoProcessor(),
        num_image_tokens=16,
        vision_feature_select_strategy="full",
        **_template(),
    ),
    "instructblip": _blip,
    "instructblip_t5": _blip,
    "qwen2_vl": lambda: _qwen(tf.Qwen2VLProcessor),
    "qwen2_5_vl": lambda: _qwen(tf.Qwen2_5_VLProcessor),
    "qwen3_vl": lambda: _qwen(tf.Qwen3VLProcessor),
    "idefics3": lambda: tf.Idefics3Processor(
        tf.Idefics3ImageProcessor(**_SMOL), _tokenizer(), image_seq_len=4, **_template()
    ),
    "smolvlm": lambda: tf.SmolVLMProcessor(
        tf.SmolVLMImageProcessor(**_SMOL),
        _tokenizer(),
        tf.SmolVLMVideoProcessor(),
        image_seq_len=4,
        **_template(),
    ),
    "gemma3": lambda: tf.Gemma3Processor(
        tf.Gemma3ImageProcessor(size=_SQUARE),
        _tokenizer(boi_token="<start>", eoi_token="<end>"),
        image_seq_length=4,
        **_template("<start>"),
    ),
    "paligemma": _paligemma,
    "internvl": lambda: tf.InternVLProcessor(
        tf.GotOcr2ImageProcessor(size=_SQUARE, max_patches=2, crop_to_patches=False),
        _tokenizer(start_image_token="<start>", end_image_token="<end>", context_image_token="<image>"),
        tf.InternVLVideoProcessor(),
        image_seq_length=4,
        **_template(),
    ),
    "mistral3": lambda: tf.PixtralProcessor(
        tf.PixtralImageProcessor(size={"longest_edge": 16}, patch_size=4),
        _tokenizer(),
        patch_size=4,
        spatial_merge_size=2,
        image_token="<image>",
        **_template(),
    ),
}


def pipeline(family):
    return Pipeline(tiny.build(family), PROCESSORS[family]())


def photo(seed):
    shape = (28, 40, 3) if seed % 2 else (30, 30, 3)
    return Image.fromarray(np.random.default_rng(seed).integers(0, 255, shape, dtype=np.uint8))
