"""The plug-in's place in a worker: vLLM calls a model's state around its encoder and its sampler."""

from typing import Any

from torch import Tensor
from vllm.v1.worker.gpu.model_states.default import DefaultModelState

from valid_ext.vllm.checks import checked_settings
from valid_ext.vllm.encoder import GroupEncoder
from valid_ext.vllm.families import architecture_of
from valid_ext.vllm.sampler import GroupSampler, rehearse
from valid_ext.vllm.settings import Role, Settings


class GroupState(DefaultModelState):
    def __new__(cls, vllm_config: Any, *arguments: Any) -> Any:
        """vLLM's registry keeps our model classes, so a later engine without the plug-in comes here too."""
        return (
            super().__new__(cls) if Settings.of(vllm_config) else DefaultModelState(vllm_config, *arguments)
        )

    def __init__(self, vllm_config: Any, *arguments: Any) -> None:
        settings, architecture = checked_settings(vllm_config), architecture_of(vllm_config.model_config)
        super().__init__(vllm_config, *arguments)
        self.roles: dict[str, Role] = {}
        self.default_plan = settings.plan(settings.method, architecture)
        self.group_encoder = GroupEncoder(
            self.encoder_runner, vllm_config, architecture, settings.max_streams
        )

    def add_request(self, req_index: int, new_req_data: Any) -> None:
        super().add_request(req_index, new_req_data)
        if role := Role.of(new_req_data.sampling_params):
            self.roles[new_req_data.req_id] = role

    def remove_request(self, req_id: str) -> None:
        super().remove_request(req_id)
        role = self.roles.pop(req_id, None)
        if role and not role.stream:
            self.group_encoder.release(role.group)

    def execute_mm_encoder(self, scheduled_encoder_inputs: dict[str, list[int]]) -> None:
        for request_id, photos in scheduled_encoder_inputs.items():
            role = self.roles.get(request_id)
            if role and role.plan.references:
                for photo in photos:
                    self.group_encoder.encode(request_id, role, photo)
        super().execute_mm_encoder(scheduled_encoder_inputs)  # it skips what is in the cache by now

    def custom_sampler(self, sampler: Any) -> tuple[Any, None]:
        return GroupSampler(sampler, self.roles), None

    def dummy_sampler_run(self, sampler: Any, hidden_states: Tensor) -> bool:
        rehearse(self.default_plan, self.compute_sample_logits(hidden_states))
        return False  # vLLM's own run follows
