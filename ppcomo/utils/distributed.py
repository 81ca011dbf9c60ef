"""The processes that share a job, as `torchrun` or `paddle.distributed.launch` started them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from ppcomo.utils.errors import RunError, UserError


class Messages(Protocol):
    """Objects between the processes, as in `torch.distributed`. No call waits for a GPU."""

    def all_gather_object(self, gathered: list[Any], own: Any, /) -> None: ...
    def broadcast_object_list(self, objects: list[Any], source: int, /) -> None: ...


@dataclass(frozen=True)
class ProcessGroup:
    """By default, one process on its own. Every process must make the same calls, in order."""

    rank: int = 0
    world_size: int = 1
    messages: Messages | None = None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def all_gather[T](self, work: Callable[[], T]) -> list[T]:
        """Every process's result of `work`. A failure in one is raised in all."""
        if self.messages is None:
            return [work()]
        try:
            outcome: Any = work()
        except (UserError, RunError) as error:
            outcome = error
        results: list[Any] = [None] * self.world_size
        self.messages.all_gather_object(results, outcome)
        for result in results:
            if isinstance(result, Exception):
                raise result
        return results

    def broadcast[T](self, work: Callable[[], T]) -> T:
        """The result of `work`, which only the first process does."""
        result: list[Any] = [None]
        self.all_gather(lambda: result.insert(0, work()) if self.is_main else None)
        if self.messages is not None:
            self.messages.broadcast_object_list(shared := result[:1], 0)
            return shared[0]
        return result[0]


SINGLE_PROCESS = ProcessGroup()
