"""Qwen-VL (2023), which transformers lacks. Importing this tells transformers' Auto classes about it."""

from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

from valid_ext.qwen_vl.model import QwenVLConfig, QwenVLForConditionalGeneration
from valid_ext.qwen_vl.processor import QwenVLProcessor

__all__ = ["QwenVLConfig", "QwenVLForConditionalGeneration", "QwenVLProcessor"]

AutoConfig.register(QwenVLConfig.model_type, QwenVLConfig)
AutoModelForImageTextToText.register(QwenVLConfig, QwenVLForConditionalGeneration)
AutoProcessor.register(QwenVLConfig, QwenVLProcessor)
