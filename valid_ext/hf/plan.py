"""Where each of a method's references gets its logits."""

from torch import Tensor

from valid_ext.hf.batch import StreamId
from valid_ext.hf.transfers import indices
from valid_ext.methods import Method
from valid_ext.methods.reference import check_exits
from valid_ext.vision.architecture import Architecture


class StreamPlan:
    """Stream 0 is the base, and stream i + 1 reads the prompt of `distinct[i]`.

    A stream's logits are its own, and then those of each of the `exits`.
    """

    def __init__(self, method: Method, architecture: Architecture, has_images: bool) -> None:
        references, tower = method.references(), architecture.tower
        check_exits(references, architecture)
        self.has_images = has_images
        self.distinct = [r for r in dict.fromkeys(references) if r.has_own_stream(tower, True)]
        self.exits = list(dict.fromkeys(filter(None, (r.early_exit() for r in references))))
        own = {r: i for i, r in enumerate(self.distinct, 1) if r.has_own_stream(tower, has_images)}
        self.streams = list(own.values())  # those that have to run beside the base
        places = {None: 0} | {each: i for i, each in enumerate(self.exits, 1)}
        # Each reference's stream, and its place among that stream's logits.
        self.slots = [(own.get(r, 0), places[r.early_exit()]) for r in references]

    def layer_logits(self, logits: Tensor, place: dict[StreamId, int], rows: int) -> Tensor:
        """`[rows, L, V]`, from each stream's `place` in `logits`. The base stands in for one with none."""
        each, size = logits.shape[1:]
        index = tuple(
            place.get((row, stream), row) * each + i for row in range(rows) for stream, i in self.slots
        )
        chosen = logits.flatten(0, 1).index_select(0, indices(index, logits.device))
        return chosen.view(rows, len(self.slots), size)
