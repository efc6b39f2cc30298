"""The waiting requests, and the policy that says which of them starts next.

A queue has one or more lanes. Each lane has at most one unfinished prefill, and the requests in it start behind that.
"""

from abc import ABC, abstractmethod
from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain

from tpu_mm.scheduling.request import Request

# One caller's answers may hold this share of the slots without being preempted for a caller that has none.
SAFE_SHARE = 1 / 8

RequestsById = OrderedDict[str, Request]  # so that an abort need not search


@dataclass(eq=False)
class Lane:
    waiting: OrderedDict[str, RequestsById] = field(default_factory=OrderedDict)  # by turn id, the oldest first
    prefilling: Request | None = None  # it has started, and has tokens left to run before it can sample

    def __iter__(self) -> Iterator[Request]:
        return chain.from_iterable(requests.values() for requests in self.waiting.values())


class RequestQueue(ABC):
    def __init__(self, lanes: list[Lane], media_lane: Lane) -> None:
        self.lanes = lanes  # in the order in which they get the next step's tokens
        self.media_lane = media_lane
        self._num_waiting = 0
        self._num_running: Counter[str] = Counter()  # by turn id

    def __len__(self) -> int:
        return self._num_waiting

    @abstractmethod
    def lane_of(self, request: Request) -> Lane: ...

    @abstractmethod
    def turn_id(self, request: Request) -> str:
        """Requests with the same id share a turn, and start in the order of their arrival."""

    @abstractmethod
    def victim_for(self, request: Request, running: Sequence[Request], max_num_seqs: int) -> Request | None:
        """The running request to preempt, if any, for a waiting one that finds no slot or too few pages."""

    def add(self, request: Request, first: bool = False) -> None:
        waiting = self.lane_of(request).waiting
        turn_id = self.turn_id(request)
        requests = waiting.setdefault(turn_id, OrderedDict())
        requests[request.request_id] = request
        self._num_waiting += 1
        if first:
            requests.move_to_end(request.request_id, last=False)
            waiting.move_to_end(turn_id, last=False)

    def remove(self, request: Request) -> None:
        waiting = self.lane_of(request).waiting
        turn_id = self.turn_id(request)
        del waiting[turn_id][request.request_id]
        self._num_waiting -= 1
        if not waiting[turn_id]:
            del waiting[turn_id]

    def peek(self, lane: Lane) -> Request | None:
        """The lane's next request: of the turn that has the fewest running, and among those the oldest."""
        best_turn_id = None
        for turn_id in lane.waiting:
            if best_turn_id is None or self._num_running[turn_id] < self._num_running[best_turn_id]:
                best_turn_id = turn_id
            if not self._num_running[turn_id]:
                break
        if best_turn_id is None:
            return None
        return next(iter(lane.waiting[best_turn_id].values()))

    def note_started(self, request: Request) -> None:
        self._num_running[self.turn_id(request)] += 1

    def note_stopped(self, request: Request) -> None:
        turn_id = self.turn_id(request)
        self._num_running[turn_id] -= 1
        if not self._num_running[turn_id]:
            del self._num_running[turn_id]

    def move_lane(self, lane: Lane, *, first: bool) -> None:
        self.lanes.remove(lane)
        self.lanes.insert(0 if first else len(self.lanes), lane)


class FCFSRequestQueue(RequestQueue):
    """First come, first served. It is for one caller, who wants all the answers as soon as can be."""

    def __init__(self) -> None:
        lane = Lane()
        super().__init__([lane], media_lane=lane)

    def lane_of(self, request: Request) -> Lane:
        return self.media_lane

    def turn_id(self, request: Request) -> str:
        return ""

    def victim_for(self, request: Request, running: Sequence[Request], max_num_seqs: int) -> None:
        return None


class FairRequestQueue(RequestQueue):
    """For many callers. Text takes turns with media, and a caller's many answers take turns with other callers'."""

    def __init__(self) -> None:
        self.text_lane = Lane()
        media_lane = Lane()
        super().__init__([self.text_lane, media_lane], media_lane=media_lane)

    def lane_of(self, request: Request) -> Lane:
        return self.media_lane if request.prompt.placeholders else self.text_lane

    def turn_id(self, request: Request) -> str:
        return request.turn_id

    def victim_for(self, request: Request, running: Sequence[Request], max_num_seqs: int) -> Request | None:
        """The newest answer of the caller that has the most."""
        if self._num_running[request.turn_id] or not self._num_running:
            return None
        ((turn_id, num_running),) = self._num_running.most_common(1)
        if num_running <= max(SAFE_SHARE * max_num_seqs, 1):
            return None
        return next(other for other in reversed(running) if other.turn_id == turn_id)


class PriorityRequestQueue(FairRequestQueue):
    """The lowest `priority` starts first, and may take the place of a higher one. Equals are treated fairly."""

    def peek(self, lane: Lane) -> Request | None:
        heads = (next(iter(requests.values())) for requests in lane.waiting.values())
        return min(heads, key=lambda head: (head.priority, self._num_running[head.turn_id]), default=None)

    def victim_for(self, request: Request, running: Sequence[Request], max_num_seqs: int) -> Request | None:
        """The newest of the least urgent."""
        least_urgent = max(reversed(running), key=lambda other: other.priority, default=None)
        if least_urgent and least_urgent.priority > request.priority:
            return least_urgent
        victim = super().victim_for(request, running, max_num_seqs)
        return victim if victim and victim.priority == request.priority else None
