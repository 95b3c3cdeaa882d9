"""This process's place among those that a launcher such as torchrun started."""

import os

from valid_ext.errors import InputError

_LAUNCHER_SETS = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def place() -> tuple[int, int]:
    """The rank, and the number of ranks. Unless all of a launcher's variables are set, it works alone."""
    if not all(map(os.environ.get, _LAUNCHER_SETS)) or os.environ["WORLD_SIZE"] == "1":
        return 0, 1
    rank, ranks = os.environ["RANK"], os.environ["WORLD_SIZE"]
    if not (rank.isdecimal() and ranks.isdecimal() and int(rank) < int(ranks)):
        raise InputError(f"the environment has RANK={rank} and WORLD_SIZE={ranks}; unset them to run alone")
    return int(rank), int(ranks)
