"""`apply`, PEFT models, and the arguments of `model.generate`."""

import functools

import peft
import pytest
import torch
import transformers as tf

import valid_ext
from tests.hf.helpers import all_logits, close
from tests.models import processors, tiny
from valid_ext import VCD, Chain, DeCo, MaskOnly, Streams, VaLiD, apply, generate
from valid_ext.errors import InputError

METHOD = VaLiD([0, 1], alpha=5.0, beta=0.01, space="logit")


@pytest.mark.parametrize("family", ["llava", "instructblip_t5"])
def test_apply_lasts_until_it_is_undone(family):
    model, inputs = tiny.build(family), tiny.inputs(family) | {"max_new_tokens": 6}
    plain, ours = model.generate(**inputs), generate(model, METHOD, **inputs)
    assert not torch.equal(plain, ours)
    applied = apply(model, METHOD)
    with pytest.raises(KeyError), apply(model, "plain"):
        close(model.generate(**inputs), plain)
        raise KeyError
    close(model.generate(inputs.pop(model.main_input_name), **inputs), ours)
    applied.undo()
    applied.undo()
    assert "generate" not in vars(model)


def test_a_partial_in_place_of_generate():
    model, inputs = tiny.build("llava"), tiny.inputs("llava") | {"max_new_tokens": 4}
    expected = generate(model, METHOD, **inputs)
    model.generate = functools.partial(generate, model, method=METHOD)
    close(model.generate(**inputs), expected)


def test_transformers_pipeline():
    own, photo = processors.pipeline("llava"), processors.photo(1)
    pipe = tf.pipeline("image-text-to-text", model=own.model, processor=own.processor)
    text = [
        {"role": "user", "content": [{"type": "image", "image": photo}, {"type": "text", "text": "a dog"}]}
    ]

    def answer():
        return pipe(text=text, max_new_tokens=6, return_full_text=False)[0]["generated_text"].strip()

    with apply(own.model, METHOD):
        ours = answer()
    assert [ours] == own.answers(own.streams(METHOD, [photo], ["a dog"]), max_new_tokens=6) != [answer()]


@pytest.mark.parametrize(
    "arguments",
    [
        {"logits_to_keep": 1},
        {"use_cache": False},
        {"output_hidden_states": False, "output_attentions": False, "synced_gpus": False},
        {"past_key_values": tf.DynamicCache},
        {"max_time": 100.0, "max_new_tokens": None, "max_length": 24},
        {"renormalize_logits": True, "suppress_tokens": [5], "forced_eos_token_id": 2},
        {"vision_feature_select_strategy": "default", "interpolate_pos_encoding": None},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_arguments_act_as_in_model_generate(arguments):
    model, inputs = tiny.model("llava"), tiny.inputs("llava") | {"max_new_tokens": 6}

    def given():
        return inputs | {
            n: v() if isinstance(v, type) else v for n, v in arguments.items() if v is not None or n in inputs
        }

    close(generate(model, MaskOnly(0.0), **given()), model.generate(**given()))


def test_stop_strings(smolvlm, astronaut):
    tokenizer, inputs = smolvlm.processor.tokenizer, smolvlm.inputs([astronaut], ["Describe this image."])
    output = generate(
        smolvlm.model, "plain", **inputs, max_new_tokens=9, stop_strings=" ", tokenizer=tokenizer
    )
    assert output.shape[1] == inputs["input_ids"].shape[1] + 1


def adapted(family, saved, model=None):
    config = peft.LoraConfig(
        r=2, target_modules=["q_proj", "fc1"], modules_to_save=saved, init_lora_weights=False
    )
    model = peft.get_peft_model(model or tiny.build(family), config).eval()
    for name, weight in model.named_parameters():
        if "modules_to_save" in name:
            weight.data += 0.1 * torch.randn_like(weight)
    return model


@pytest.mark.parametrize(
    ("family", "saved"),
    [
        ("llava", ["vision_tower", "lm_head"]),
        ("smolvlm", ["post_layernorm", "connector", "embed_tokens", "text_model.norm"]),
        ("qwen2_5_vl", ["merger"]),
        ("mistral3", ["multi_modal_projector"]),
    ],
)
def test_a_peft_model_is_its_merged_model(family, saved):
    model, inputs = adapted(family, saved), tiny.inputs(family)
    methods = (Chain(VaLiD([1, 2], align=True), VCD()), DeCo([1]))

    def logits(model):
        return torch.cat([all_logits(Streams(model, method, **inputs)) for method in methods], 1)

    ours, tokens = logits(model), generate(model, METHOD, **inputs, max_new_tokens=4)
    with apply(model, METHOD):
        close(model.generate(**inputs, max_new_tokens=4), tokens)
    with model.disable_adapter():
        close(logits(model), logits(tiny.model(family)))
    assert (ours - logits(tiny.model(family))).abs().max() > 0.1
    close(ours, logits(model.merge_and_unload()))


def test_an_adapter_that_lives_in_the_wrapper_is_refused():
    sizes = {"num_layers": 2, "token_dim": 32, "num_attention_heads": 4}
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, **sizes)
    with pytest.raises(InputError, match="PROMPT_TUNING"):
        apply(peft.get_peft_model(tiny.build("llava"), config))


def test_an_adapters_folder(tmp_path):
    base = processors.pipeline("llava")
    for part in (base.model, base.processor):
        part.save_pretrained(tmp_path / "base")
    tuned = adapted("llava", ["multi_modal_projector"], valid_ext.load(tmp_path / "base", dtype="float32")[0])
    tuned.save_pretrained(tmp_path / "tuned")
    model, _ = valid_ext.load(tmp_path / "tuned", dtype="float32")
    close(*(all_logits(Streams(each, METHOD, **tiny.inputs("llava"))) for each in (model, tuned)))

    config = tmp_path / "tuned/adapter_config.json"
    config.write_text(config.read_text().replace("q_proj", "k_proj"))
    with pytest.raises(InputError, match="adapter's weights are missing"):
        valid_ext.load(tmp_path / "tuned")
    (tmp_path / "base").rename(tmp_path / "moved")
    with pytest.raises(InputError, match="set base_model_name_or_path"):
        valid_ext.load(tmp_path / "tuned")


def test_a_misplaced_argument_is_refused():
    model, inputs = tiny.build("llava"), tiny.inputs("llava")
    for positional, named, message in [
        (VaLiD, inputs, "as an object"),
        (inputs, {}, "as an object"),
        (inputs["input_ids"], inputs, "`input_ids` is given twice"),
    ]:
        with pytest.raises(InputError, match=message):
            generate(model, positional, **named)


def test_a_positional_none_keeps_its_place():
    model, prompt = tiny.build("llava"), torch.tensor([[5, 6, 7]], device=tiny.DEVICE)
    only_nine = [lambda ids, scores: scores.where(torch.arange(scores.shape[1]).to(ids) == 9, -torch.inf)]
    assert generate(model, prompt, None, only_nine, max_new_tokens=1)[0, -1] == 9
