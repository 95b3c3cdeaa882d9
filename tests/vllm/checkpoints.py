"""The tiny models as vLLM can run them: its attention needs wider heads, and tensor parallel two of them."""

import re

import transformers as tf
from safetensors.torch import load_file, save_file

from tests.models import processors, tiny

FAMILIES = ["idefics3", "smolvlm", "llava", "qwen2_5_vl", "qwen3_vl"]
WIDTH = 128
QWEN_MARKS = {
    "<image>": "<|image_pad|>",
    "<video>": "<|video_pad|>",
    "<start>": "<|vision_start|>",
    "<end>": "<|vision_end|>",
}


def save(family, folder):
    config, processor = tiny.CONFIGS[family](), processors.PROCESSORS[family]()
    text, vision = config.text_config, config.vision_config
    text.update({"hidden_size": WIDTH, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64})
    if family.startswith("qwen"):
        text.rope_parameters["mrope_section"] = [12, 10, 10]
        text.rope_parameters["mrope_interleaved"] = family == "qwen3_vl"
        vision.out_hidden_size = WIDTH
    if family == "llava":  # as deep as LLaVA-1.5's, so that it gets the paper's layers
        vision.num_hidden_layers = 24
    if family in ("idefics3", "smolvlm"):
        processor.image_processor.do_image_splitting = True
    model = tiny.build(family, config)
    for name, weight in model.named_parameters():  # as uncertain as at their usual width
        if weight.ndim == 2 and WIDTH in weight.shape and "vis" not in name:
            weight /= 3 if "lm_head" in name else 2
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    if (
        family == "llava"
    ):  # vLLM knows the names in the published checkpoints, which transformers has shortened
        weights = load_file(path := folder / "model.safetensors")
        save_file(
            {k.replace("vision_tower.", "vision_tower.vision_model."): v for k, v in weights.items()}, path
        )
    if family.startswith("qwen"):  # vLLM spells these out
        for path in [*folder.glob("token*.json"), folder / "chat_template.jinja"]:
            path.write_text(re.sub("|".join(QWEN_MARKS), lambda mark: QWEN_MARKS[mark[0]], path.read_text()))
    return str(folder)


def load(name, dtype="float32", **options):
    model = tf.AutoModelForImageTextToText.from_pretrained(name, dtype=dtype)
    return model, tf.AutoProcessor.from_pretrained(name, **options)
