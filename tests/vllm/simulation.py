"""The real scheduler with no model: its configuration, its requests, and a worker that checks its orders."""

import copy
import zlib
from collections import defaultdict
from types import SimpleNamespace

import torch
from vllm import EngineArgs, SamplingParams
from vllm.multimodal.inputs import MultiModalFeatureSpec, MultiModalKwargsItem, PlaceholderRange
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from tests.models.tiny import IMAGE
from valid_ext.vllm import engine_args
from valid_ext.vllm.settings import Role

WRONG = 0  # the token that a worker gives for any fault


def engine_config(model, **options):
    return EngineArgs(
        model, **engine_args(**{"dtype": "float32", "enforce_eager": True} | options)
    ).create_engine_config()


def make_scheduler(kind, config, blocks, block_size, caching=True, **options):
    config = copy.copy(config)
    config.scheduler_config, config.cache_config = map(
        copy.copy, (config.scheduler_config, config.cache_config)
    )
    vars(config.scheduler_config).update(options)
    vars(config.cache_config).update(
        num_gpu_blocks=blocks, block_size=block_size, enable_prefix_caching=caching
    )
    init_none_hash(sha256)
    spec = AttentionSpec(block_size=block_size, num_kv_heads=1, head_size=64, dtype=torch.float32)
    layers = KVCacheGroup({"layer": spec}, FullAttentionManager.config(), block_size, spec.dcp_sharded)
    return kind(
        vllm_config=config,
        kv_cache_config=KVCacheConfig(blocks, [], [layers]),
        structured_output_manager=StructuredOutputManager(config),
        block_size=block_size,
        collect_stats=True,
    )


def make_request(scheduler, name, parts, max_tokens, method=None, **options):
    """Each of the prompt's `parts` is a list of tokens, or a photo's name and its count of tokens."""
    tokens, images = [], []
    for part in parts:
        if isinstance(part, tuple):
            place = PlaceholderRange(len(tokens), part[1])
            images.append(MultiModalFeatureSpec(MultiModalKwargsItem.dummy(), "image", part[0], place))
        tokens += [IMAGE] * part[1] if isinstance(part, tuple) else part
    params = SamplingParams(max_tokens=max_tokens, extra_args=method and {"valid_method": method})
    caching = scheduler.cache_config.enable_prefix_caching
    hasher = get_request_block_hasher(scheduler.block_size, sha256) if caching else None
    return Request(name, tokens, params, None, mm_features=images, block_hasher=hasher, **options)


def next_token(tokens):
    return 1 + zlib.crc32(bytes(tokens)) % 100


class Worker:
    """Keeps a KV cache of what was computed where. A token is right only if its whole group agrees."""

    def __init__(self, block_size):
        self.block_size, self.streams, self.slots, self.encoded = block_size, {}, {}, set()

    def step(self, output):
        for name in output.finished_req_ids | output.preempted_req_ids:
            self.streams.pop(name, None)
        self.encoded -= set(output.free_encoder_mm_hashes)
        for new in output.scheduled_new_reqs:
            places = [(image.identifier, image.mm_position) for image in new.mm_features]
            self.streams[new.req_id] = SimpleNamespace(
                tokens=list(new.prefill_token_ids),
                computed=new.num_computed_tokens,
                blocks=list(new.block_ids[0]),
                role=Role.of(new.sampling_params),
                images=[identifier for identifier, _ in places],
                image_at={at.offset + n: identifier for identifier, at in places for n in range(at.length)},
            )
        cached = output.scheduled_cached_reqs
        for name, blocks in zip(cached.req_ids, cached.new_block_ids, strict=True):
            self.streams[name].blocks += blocks[0] if blocks else []
        for name, photos in output.scheduled_encoder_inputs.items():
            self.encoded |= {self.streams[name].images[photo] for photo in photos}

        sampling, tokens = defaultdict(list), {}
        for name, count in output.num_scheduled_tokens.items():
            stream = self.streams[name]
            for position in range(stream.computed, stream.computed + count):
                assert position not in stream.image_at or stream.image_at[position] in self.encoded
                self.slots[self._slot(stream, position)] = self._content(stream, position)
            stream.computed += count
            if stream.computed == len(stream.tokens):
                sampling[stream.role.group if stream.role else name].append(name)
        for base, names in sampling.items():
            members = [self.streams[name] for name in names]
            token = next_token(self.streams[base].tokens) if self._is_right(members) else WRONG
            for name, member in zip(names, members, strict=True):
                member.tokens.append(token)
                tokens[name] = [token]
        names = list(output.num_scheduled_tokens)
        return ModelRunnerOutput(req_ids=names, sampled_token_ids=[tokens.get(name, []) for name in names])

    def _slot(self, stream, position):
        return stream.blocks[position // self.block_size], position % self.block_size

    def _content(self, stream, position):
        return stream.image_at.get(position, stream.tokens[position])

    def _is_right(self, members):
        role = members[0].role
        texts = {bytes(token for token in member.tokens if token != IMAGE) for member in members}
        return (
            len(members)
            == (role.plan.streams if role else 1)
            == len({tuple(each.images) for each in members})
            and len(texts) == 1
            and all(
                self.slots.get(self._slot(member, position)) == self._content(member, position)
                for member in members
                for position in range(len(member.tokens))
            )
        )
