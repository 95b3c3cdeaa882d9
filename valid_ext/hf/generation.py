"""`generate`: transformers' own search, sampling and stopping, fed by the stream engine."""

import inspect
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from valid_ext.errors import InputError
from valid_ext.hf.adapter import Driver
from valid_ext.hf.streams import Streams, unwrap
from valid_ext.hf.trace import Step
from valid_ext.methods import Method
from valid_ext.vision.architecture import language_model_of

_REFUSED = (
    "assistant_early_exit",
    "assistant_model",
    "constraints",
    "custom_generate",
    "dola_layers",
    "force_words_ids",
    "output_attentions",
    "output_hidden_states",
    "penalty_alpha",
    "prefill_chunk_size",
    "prompt_lookup_num_tokens",
    "synced_gpus",
    "token_healing",
    "use_mtp",
)
_FOR_STREAMS = {"policy", "tower", "images", "preprocess", "cache", "past_key_values", "position_ids"}
_FOR_SEARCH = {"use_cache", "output_attentions", "output_hidden_states", "logits_to_keep", "return_dict"}


def generate(
    model: Any, inputs: Tensor | None = None, /, method: Method | None = None, **arguments: Any
) -> Any:
    """`model.generate(...)`, decoding with `method`: by default `VaLiD()`.

    Beside the model's inputs and generation settings, it takes the options of `Streams` and `generate_from`.
    """
    if isinstance(inputs, Method):
        inputs, method = None, inputs
    model = unwrap(model)
    if inputs is not None:
        arguments[model.main_input_name] = inputs
    names = (set(inspect.signature(model.forward).parameters) | _FOR_STREAMS) - _FOR_SEARCH
    settings = {name: arguments.pop(name) for name in set(arguments) - names}
    _search_config(language_model_of(model), settings)  # refuses before any work is done
    return generate_from(Streams(model, method, **arguments), **settings)


def generate_from(
    streams: Streams, *, trace: list[Step] | None = None, seeds: Sequence[int] | None = None, **settings: Any
) -> Any:
    """Decode on from where `streams` stands, and return what `model.generate` returns.

    `streams` is left with a row for each returned sequence, after that sequence's last token.
    `trace` is a list that gets a `Step` for each token; references then never sleep. `seeds` gives each row
    its own random numbers for sampling, so that the batch changes nothing.
    """
    config = _search_config(streams.runner.module, settings)
    if seeds is not None and (
        len(seeds) != len(streams) or max(config.num_beams or 1, config.num_return_sequences or 1) > 1
    ):
        raise InputError("`seeds` takes one seed a row, with one beam and one sequence a row")
    text = streams.text()
    if config.cache_implementation == "static":
        length = text["input_ids"].shape[1] + (config.max_new_tokens or config.max_length or 20)
        streams.use_static_cache(length, config)
    if streams.runner.config.is_encoder_decoder:  # the streams hold the real ones
        text["encoder_outputs"] = BaseModelOutput(text["attention_mask"][..., None].float())
    return Driver(streams, config, trace, seeds).run(**text, **settings)


def _search_config(speaker: Any, settings: dict[str, Any]) -> Any:
    """The settings that `generate` will use, unless one cannot be honoured."""
    given = {name: value for name, value in settings.items() if name != "generation_config"}
    config, rest = speaker._prepare_generation_config(settings.get("generation_config"), **given)
    refused = [name for name in _REFUSED if rest.get(name) or getattr(config, name, None)]
    refused += [
        name for name in ("guidance_scale", "num_beam_groups") if getattr(config, name, None) not in (None, 1)
    ]
    if config.cache_implementation not in (None, "dynamic", "static", "hybrid"):
        refused.append(f"cache_implementation={config.cache_implementation!r}")
    if refused:
        raise InputError(f"`{refused[0]}` is not supported with contrastive decoding")
    return config
