"""The processes that share a job, as `torchrun` or `paddle.distributed.launch` started them."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol, TypeVar

from ppcomo.errors import RunError, UserError

T = TypeVar("T")

_LAUNCHERS = {
    "paddle": ("paddle.distributed.launch", "PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM"),
    "torch": ("torchrun", "RANK", "WORLD_SIZE"),
}


class Messages(Protocol):
    """Objects between the processes, as in `torch.distributed`. No call waits for a GPU."""

    def all_gather_object(self, gathered: list[Any], own: Any, /) -> None: ...
    def broadcast_object_list(self, objects: list[Any], source: int, /) -> None: ...


@dataclass(frozen=True)
class Team:
    """By default, one process on its own. Every process must make the same calls, in order."""

    rank: int = 0
    size: int = 1
    messages: Messages | None = None

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def each(self, work: Callable[[], T]) -> list[T]:
        """Every process's result of `work`. A failure in one is raised in all."""
        if self.messages is None:
            return [work()]
        try:
            outcome: Any = work()
        except (UserError, RunError) as error:
            outcome = error
        results: list[Any] = [None] * self.size
        self.messages.all_gather_object(results, outcome)
        for result in results:
            if isinstance(result, Exception):
                raise result
        return results

    def from_leader(self, work: Callable[[], T]) -> T:
        """The result of `work`, which only the first process does."""
        result: list[Any] = [None]
        self.each(lambda: result.insert(0, work()) if self.leads else None)
        if self.messages is not None:
            self.messages.broadcast_object_list(shared := result[:1], 0)
            return shared[0]
        return result[0]


ALONE = Team()


@cache
def join_team(backend: str, device: str) -> Team:
    launched = {
        name: (int(os.environ[rank]), int(os.environ[size]))
        for name, (_, rank, size) in _LAUNCHERS.items()
        if rank in os.environ and int(os.environ.get(size, "1")) > 1
    }
    if not launched:
        return ALONE
    if backend not in launched:
        raise UserError(f"start the {backend} backend's processes with {_LAUNCHERS[backend][0]}")
    from ppcomo.backends import backend_class

    team = Team(*launched[backend], backend_class(backend).connect(device))
    if not team.leads:
        logging.getLogger("ppcomo").setLevel(logging.ERROR)
    return team
