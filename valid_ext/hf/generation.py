"""`generate`: transformers' own settings, search and stopping, fed by the stream engine."""

import inspect
import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from transformers import Cache

from valid_ext.errors import InputError
from valid_ext.hf import compat
from valid_ext.hf.adapter import Adapter
from valid_ext.hf.streams import Streams
from valid_ext.hf.trace import Step
from valid_ext.hf.wrappers import unwrap
from valid_ext.methods import Method, Verify
from valid_ext.methods.syntax import as_method
from valid_ext.vision.architecture import Tower, language_model_of

_REFUSED = (
    "adapter_names",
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
_CACHE_NAMES = ("cache", "past_key_values")
_FOR_SEARCH = {"use_cache", "output_attentions", "output_hidden_states"}
_WITHOUT_EFFECT = ("logits_to_keep", "return_dict")  # only the last position's logits are ever computed
# The streams behind each cache that a caller holds, from which that conversation's next turn goes on.
_STREAMS: weakref.WeakKeyDictionary[Any, Streams] = weakref.WeakKeyDictionary()


def generate(
    model: Any,
    /,
    *positional: Any,
    method: Method | str | None = None,
    policy: str = "wake",
    tower: Tower | None = None,
    processor: Any = None,
    images: Any = None,
    preprocess: Any = None,
    seeds: Sequence[int] | None = None,
    trace: list[Step] | None = None,
    **arguments: Any,
) -> Any:
    """`model.generate(*positional, **arguments)`, decoding with `method`.

    method: a `Method`, or its text as in "valid(alpha=0.5)"; by default `VaLiD()`. It may also be positional.
    policy: when references run, "wake", "joint" or "lazy". It changes results only by rounding.
    tower: where an unlisted architecture keeps its vision encoder.
    processor: the model's own, for a method that adds text of its own, such as ICD and Verify.
    images, preprocess: for a method that changes the raw photos, such as RITUAL: the PIL images, and a
        function that makes the inputs from such images.
    seeds: a seed for each row's sampling, so that the batch changes nothing.
    trace: a list that gets a `Step` for each token.
    """
    model = unwrap(model)
    method = next((each for each in positional if isinstance(each, Method | str)), method)
    rest = [each for each in positional if not isinstance(each, Method | str)]
    arguments = _by_name(model, rest, arguments)
    cache = next((c for c in [arguments.pop(name, None) for name in _CACHE_NAMES] if c is not None), None)
    names = {*inspect.signature(model.forward).parameters, "position_ids"} - _FOR_SEARCH
    inputs = {name: arguments.pop(name) for name in arguments.keys() & names}
    _search_config(language_model_of(model), arguments)  # refuses before any work is done

    method, streams = as_method(method), _streams_behind(cache)
    if streams and streams.model is model and streams.method == method.resolve(streams.architecture):
        streams.resume(images=images, preprocess=preprocess, **inputs)
    elif streams:
        raise InputError("this cache was made with another model or method: leave it out to start afresh")
    else:
        sources = {"images": images, "preprocess": preprocess, "processor": processor}
        streams = Streams(model, method, policy=policy, tower=tower, **sources, **inputs)
    output = generate_from(streams, trace=trace, seeds=seeds, **arguments)

    returned = output.get(streams.runner.cache_name) if isinstance(output, dict) else None
    if cache is not None:  # it is filled in place, as by `model.generate`
        filled = streams.base_cache() if returned is None else returned
        if type(filled) is type(cache):
            vars(cache).update(vars(filled))
        _STREAMS[cache] = streams
    if returned is not None:
        _STREAMS[returned] = streams
    return output


def _by_name(model: Any, positional: list[Any], named: dict[str, Any]) -> dict[str, Any]:
    names = list(inspect.signature(type(model).generate).parameters)[1:]
    arguments = dict(zip(names, positional, strict=False))
    if twice := arguments.keys() & named.keys():
        raise InputError(f"`{min(twice)}` is given twice")
    arguments |= {name: value for name, value in named.items() if name not in _WITHOUT_EFFECT}
    if (first := arguments.pop("inputs", None)) is not None:
        if not isinstance(first, Tensor):
            raise InputError(
                f"generate cannot use {first!r:.60}: pass a method as an object, such as VaLiD(), "
                "and the processor's output as `**inputs`"
            )
        if arguments.get(model.main_input_name) is not None:
            raise InputError(f"`{model.main_input_name}` is given twice")
        arguments[model.main_input_name] = first
    return arguments


def _streams_behind(cache: Any) -> Streams | None:
    if cache is None or (isinstance(cache, Cache) and cache not in _STREAMS and not cache.get_seq_length()):
        return None
    if not isinstance(cache, Cache) or cache not in _STREAMS:
        raise InputError(
            "`past_key_values` must be empty, or a cache that contrastive decoding filled: any other lacks "
            "the references' caches"
        )
    return _STREAMS[cache]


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
    if config.cache_implementation == "static":
        streams.use_static_cache(config.max_new_tokens or config.max_length or 20, config)
    settings = {name: value for name, value in settings.items() if name not in _WITHOUT_EFFECT}
    if isinstance(streams.method, Verify):
        from valid_ext.hf.verifying import VerifyingAdapter  # it asks through a Pipeline, which decodes here

        return VerifyingAdapter(streams, config, trace, seeds).run(**settings)
    return Adapter(streams, config, trace, seeds).run(**settings)


def _search_config(model: Any, settings: dict[str, Any]) -> Any:
    """The settings that `generate` will use, unless one cannot be honoured."""
    given = {name: value for name, value in settings.items() if name != "generation_config"}
    config, rest = compat.generation_config(model, settings.get("generation_config"), given)
    refused = [name for name in _REFUSED if rest.get(name) or getattr(config, name, None)]
    refused += [
        name for name in ("guidance_scale", "num_beam_groups") if getattr(config, name, None) not in (None, 1)
    ]
    if config.cache_implementation not in (None, "dynamic", "static", "hybrid"):
        refused.append(f"cache_implementation={config.cache_implementation!r}")
    if refused:
        raise InputError(f"`{refused[0]}` is not supported with contrastive decoding")
    return config
