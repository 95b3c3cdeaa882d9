"""Drives the real scheduler through random traffic, against a worker that has no model."""

import random
from collections import Counter, defaultdict, deque

import pytest
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.request import RequestStatus

from tests.vllm.simulation import Worker, engine_config, make_request, make_scheduler, next_token
from valid_ext.vllm.scheduler import GroupScheduler

BLOCK, LONGEST = 4, 64
METHODS = ["plain", "plain", None, "vcd", "m3id", "mask", "valid(layers=[3, 23])", "valid(layers=[1, 2])+vcd"]


@pytest.fixture(scope="module")
def config(checkpoint):
    return engine_config(checkpoint("llava"), max_model_len=LONGEST)


class Run:
    """The engine's loop, with up to `depth` steps in flight."""

    def __init__(self, scheduler, depth=1):
        self.scheduler, self.depth, self.worker, self.flying = scheduler, depth, Worker(BLOCK), deque()
        self.prompts, self.tokens, self.ends, self.errors = {}, defaultdict(list), {}, {}
        self.preemptions = 0  # of requests that have references

    def add(self, name, *arguments, **options):
        request = make_request(self.scheduler, name, *arguments, **options)
        self.prompts[name] = list(request.prompt_token_ids)
        self.scheduler.add_request(request)

    def abort(self, names):
        for request in self.scheduler.finish_requests(names, RequestStatus.FINISHED_ABORTED):
            assert request.request_id not in self.ends
            self.ends[request.request_id] = "abort"

    def step(self):
        if scheduled := self.scheduler.should_schedule():
            output = self.scheduler.schedule()
            roles = (self.worker.streams[n].role for n in output.preempted_req_ids & self.prompts.keys())
            self.preemptions += sum(bool(role and role.plan.references) for role in roles)
            self.flying.append((output, self.worker.step(output)))
        if self.flying and (len(self.flying) >= self.depth or not scheduled):
            for client in self.scheduler.update_from_output(*self.flying.popleft()).values():
                for output in client.outputs:
                    assert output.request_id in self.prompts and output.request_id not in self.ends
                    self.tokens[output.request_id] += output.new_token_ids
                    if output.finish_reason is not None:
                        self.ends[output.request_id] = str(output.finish_reason)
                        self.errors[output.request_id] = output.error

    def drain(self):
        for _ in range(5000):
            if not (self.flying or self.scheduler.has_requests()):
                return
            self.step()
        raise AssertionError("the scheduler hangs")

    def check(self):
        for name, prompt in self.prompts.items():
            whole = prompt + self.tokens[name]
            right = [next_token(whole[:end]) for end in range(len(prompt), len(whole))]
            assert self.tokens[name] == right, "a wrong token"
        scheduler, encoder = self.scheduler, self.scheduler.encoder_cache_manager
        assert self.ends.keys() == self.prompts.keys()
        assert scheduler.get_kv_cache_usage() == 0 and encoder.num_freeable_slots == encoder.cache_size
        assert not (scheduler.requests or scheduler._groups or scheduler._held or scheduler._decoding)
        assert not self.worker.streams


def random_traffic(config, seed, kind=GroupScheduler):
    draw = random.Random(seed)
    slots, depth = draw.choice([8, 9, 16, 40]), draw.choice([1, 2, 2, 3])
    scheduler = make_scheduler(
        kind,
        config,
        blocks=draw.choice([50, 60, 80, 110, 400]),
        block_size=BLOCK,
        caching=draw.random() < 0.7,
        async_scheduling=depth > 1,
        policy=draw.choice(["fcfs", "priority"]),
        max_num_seqs=slots,
        max_num_batched_tokens=draw.choice([slots, 50, 512]),
        max_num_encoder_input_tokens=draw.choice([16, 512]),
        encoder_cache_size=draw.choice([16, 40, 512]),
        long_prefill_token_threshold=draw.choice([0, 0, 5]),
        scheduler_reserve_full_isl=draw.random() < 0.7,
        watermark=draw.choice([0, 0, 0.05]),
    )
    run, lengths = Run(scheduler, depth), {}
    while len(lengths) < 40:
        if draw.random() < 0.25:
            photos = [
                (f"photo {n}", 3 + 3 * n) for n in draw.choices(range(4), k=draw.choice([0, 1, 1, 1, 2]))
            ]
            parts = [[1] * draw.choice([0, 1, 5]), *photos, [draw.randint(2, 4)] * draw.randint(2, 6)]
            name = str(len(lengths))
            lengths[name] = draw.choice([1, 2, draw.randint(3, 30), draw.randint(3, 30), LONGEST])
            run.add(
                name,
                parts,
                lengths[name],
                draw.choice(METHODS),
                priority=draw.randrange(3),
                client_index=len(name),
            )
        luck = draw.random()
        if luck < 0.06 and (live := sorted(run.prompts.keys() - run.ends.keys())):
            run.abort(draw.choice(live))
        elif luck < 0.07:  # a client with several requests goes away
            run.abort([name for name in lengths if name.endswith("3")] if luck > 0.061 else None)
        elif luck < 0.08:
            scheduler.reset_prefix_cache(reset_running_requests=True)
        run.step()
    run.drain()
    run.check()
    for name, length in lengths.items():
        if run.ends[name] == "error":
            assert run.errors[name].code == "validation_error" and not run.tokens[name]
        elif run.ends[name] == "length" and length + len(run.prompts[name]) < LONGEST:
            assert len(run.tokens[name]) == length
    return Counter(run.ends.values()) + Counter(preemptions=run.preemptions)


def test_no_wrong_token_hang_or_leak_in_random_traffic(config):
    seen = sum((random_traffic(config, seed) for seed in range(600)), Counter())
    assert min(seen["preemptions"], seen["abort"], seen["length"]) > 2000 and seen["error"] > 100


class WithoutBarrier(GroupScheduler):
    def _is_held(self, request):
        return False


class WithoutGroupPreemption(GroupScheduler):
    def _preempt_broken(self):
        self._broken.clear()


@pytest.mark.parametrize(
    ("kind", "fault"), [(WithoutBarrier, "a wrong token"), (WithoutGroupPreemption, "hangs")]
)
def test_the_traffic_finds_a_missing_rule(config, kind, fault):
    with pytest.raises(AssertionError, match=fault):
        for seed in range(10):
            random_traffic(config, seed, kind)


PROMPT = [[1], ("photo", 6), [2, 3]]


@pytest.mark.parametrize("scarce", [{"max_num_seqs": 8, "blocks": 400}, {"max_num_seqs": 40, "blocks": 42}])
def test_a_group_is_not_starved_by_small_requests(config, scarce):
    run = Run(make_scheduler(GroupScheduler, config, block_size=BLOCK, caching=False, **scarce), depth=2)
    for step in range(60):
        run.add(str(step), PROMPT, 10, "plain")
        if step == 10:
            run.add("group", PROMPT, 10)
        run.step()
    assert run.ends["group"] == "length"
    run.drain()
    run.check()


def test_a_group_that_has_begun_finishes_while_admission_is_paused(config):
    run = Run(make_scheduler(GroupScheduler, config, 400, BLOCK, max_num_seqs=16, max_num_batched_tokens=16))
    run.add("begun", PROMPT, 3)
    run.add("waiting", PROMPT, 3)
    run.step()
    run.scheduler.set_pause_state(PauseState.PAUSED_NEW)
    run.drain()
    assert run.ends == {"begun": "length"}


def test_a_request_with_no_limit_of_its_own_ends_where_the_cache_does(config):
    run = Run(make_scheduler(GroupScheduler, config, 1 + 8 * 5, BLOCK))
    run.add("unlimited", PROMPT, LONGEST - 9)
    run.drain()
    run.check()
    assert len(run.tokens["unlimited"]) == 5 * BLOCK - 9


@pytest.mark.parametrize(
    ("parts", "max_tokens", "method", "message"),
    [
        (PROMPT, 12, None, "21 tokens in each of 8 streams, and the KV cache holds 20"),
        ([*PROMPT, [5] * 11], LONGEST, None, "KV cache holds 20"),
        (PROMPT, 1, "valid(layers=[25])", "layer 25 is out of range"),
        (
            PROMPT,
            1,
            "valid(layers=[1, 2, 3, 4, 5, 6, 7, 8])",
            "9 streams, and the server's --max-streams is 8",
        ),
        (PROMPT, 1, "verify", "Verify is not supported"),
        (PROMPT[:2], 1, None, "must end with text"),
        ([("photo", 6), [2]], 1, "m3id", "two tokens of text"),
    ],
)
def test_a_request_that_cannot_run_is_refused_in_one_step(config, parts, max_tokens, method, message):
    run = Run(make_scheduler(GroupScheduler, config, 1 + 8 * 5, BLOCK))
    run.add("refused", parts, max_tokens, method)
    run.step()
    assert run.errors["refused"].code == "validation_error" and message in run.errors["refused"].message
    run.add("next", PROMPT, 11)
    run.drain()
    run.check()


def test_video_streamed_input_and_too_few_slots_are_refused(checkpoint):
    config = engine_config(checkpoint("llava"), method="vcd", max_model_len=LONGEST, max_num_seqs=4)
    run = Run(make_scheduler(GroupScheduler, config, 400, BLOCK))
    run.add("wide", PROMPT, 1, "valid")
    for _ in range(2):
        run.add("streamed", PROMPT, 1, resumable=True)
    video = make_request(run.scheduler, "video", PROMPT, 1)
    video.mm_features[0].modality, run.prompts["video"] = "video", []
    run.scheduler.add_request(video)
    run.drain()
    run.check()
    for name, message in {
        "wide": "--max-num-seqs allows 4",
        "streamed": "streamed input",
        "video": "video",
    }.items():
        assert message in run.errors[name].message


def test_a_fault_of_a_hidden_request_is_the_base_s(config):
    run = Run(make_scheduler(GroupScheduler, config, 400, BLOCK))
    run.add("base", PROMPT, 9)
    run.step()
    run.scheduler.encoder_cache_mismatch_reqs.add(run.scheduler.running[-1].request_id)
    run.drain()
    run.check()
    assert run.ends == {"base": "error"}
