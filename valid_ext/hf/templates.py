"""Chat templates: whether a processor has one that shows images, and the prompts that it makes."""

from collections.abc import Sequence
from typing import Any

from valid_ext.errors import InputError
from valid_ext.vision.architecture import FAMILIES

Message = dict[str, Any]


def question_messages(question: str, photos: int = 1, system: str | None = None) -> list[Message]:
    user = {"role": "user", "content": [*[{"type": "image"}] * photos, {"type": "text", "text": question}]}
    return [{"role": "system", "content": [{"type": "text", "text": system}]}, user] if system else [user]


def render(processor: Any, messages: Sequence[Message]) -> str:
    """The prompt for the next answer. With no template, as in InstructBLIP, it is the bare question."""
    parts = [part for message in messages for part in message["content"]]
    texts = [part["text"] for part in parts if part["type"] == "text"]
    if not processor.chat_template:
        if len(messages) > 1 or len(parts) - len(texts) > 1:
            raise InputError(
                "this model has no chat template, so it takes one photo and a question, and no more"
            )
        return " ".join(texts)
    try:
        prompt = str(processor.apply_chat_template(list(messages), add_generation_prompt=True))
    except Exception as error:  # a template may raise anything
        raise InputError(
            f"the model's chat template cannot take this prompt: {error}".splitlines()[0]
        ) from None
    if messages[0]["role"] == "system" and texts[0].strip() not in prompt:
        raise InputError("the model's chat template leaves out a system prompt")
    return prompt


def require_template(processor: Any, model_type: str) -> None:
    """Fine-tuning often leaves a template with the tokenizer alone, and that one may be for text only."""
    if not processor.chat_template:
        if model_type not in FAMILIES or not FAMILIES[model_type].chat:
            return
        processor.chat_template = processor.tokenizer.chat_template
    cure = "copy chat_template.jinja from the model that it was trained from"
    if not processor.chat_template:
        raise InputError(f"it has no chat template; {cure}")
    try:
        prompt = render(processor, question_messages("?"))
    except InputError:
        prompt = None
    # A template for text prints the list of parts as it stands, or skips the image.
    if prompt is None or "'type'" in prompt or str(getattr(processor, "image_token", "")) not in prompt:
        raise InputError(f"its chat template is for text only, and marks no image; {cure}")
