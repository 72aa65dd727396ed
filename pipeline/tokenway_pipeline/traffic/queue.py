"""The one order in which requests wait: at admission, for a worker, and through a pause.

A higher priority goes first. Tenants of one priority take turns by their tokens over their
weights (start-time fair queueing). Within a tenant, a request's own priority decides, and then
when it is due. With one tenant and no priorities, that leaves only the last.
"""

import itertools
from bisect import bisect_left, insort
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Generic, TypeVar, get_args

from tokenway_pipeline.base.records import Record
from tokenway_pipeline.base.tenants import DEFAULT_TENANT, Priority, Tenant

T = TypeVar("T")
# The lowest number goes first.
LEVELS: dict[Priority, int] = {name: level for level, name in enumerate(get_args(Priority))}
# So that nobody starves, a lower priority is owed one turn in so many, and keeps as much of a
# full queue. A smaller request that passes it counts as a part of a turn.
OWED_ONE_IN = 20
_ORDER = attrgetter("order")


class Claim(Record):
    """Who waits, and for how much."""

    tenant: Tenant = DEFAULT_TENANT
    tokens: float = 1.0  # an estimate, which `Turn.correct` mends
    rank: int = 0  # from the request's own priority. The lowest goes first.


@dataclass(slots=True, eq=False)
class _Account(Generic[T]):
    virtual_time: float = 0.0  # the tokens that it was served, over its weight
    waiting: list["Turn[T]"] = field(default_factory=list)  # in order


@dataclass(slots=True, eq=False)
class Turn(Generic[T]):
    waiter: T
    claim: Claim
    level: int
    due: float
    order: tuple[int, float, int]
    account: _Account[T]
    is_waiting: bool = True

    def correct(self, tokens: float) -> None:
        """It was served, and took so many more tokens than it claimed."""
        self.account.virtual_time += tokens / self.claim.tenant.weight


class _Level(Generic[T]):
    """The tenants of one priority."""

    __slots__ = ("accounts", "count", "passed_by", "virtual_time", "waiting")

    def __init__(self) -> None:
        self.accounts: dict[str, _Account[T]] = {}
        self.waiting: set[_Account[T]] = set()
        self.count = 0
        self.virtual_time = 0.0  # of the tenant that was served last, before that
        self.passed_by = 0.0  # turns of higher priorities, since its own last

    def first(self) -> Turn[T]:
        return min(self.waiting, key=lambda a: (a.virtual_time, a.waiting[0].order[-1])).waiting[0]

    def last(self) -> Turn[T]:
        """Of the tenant that has the most waiting, for its weight."""
        lasts = [account.waiting[-1] for account in self.waiting]
        return max(lasts, key=lambda t: (len(t.account.waiting) / t.claim.tenant.weight, t.due))


class FairQueue(Generic[T]):
    """It forgets what the tenants have had once nobody waits."""

    def __init__(self) -> None:
        self._levels: dict[int, _Level[T]] = {}
        self._numbers = itertools.count()
        self.count = 0

    def add(self, waiter: T, claim: Claim, due: float) -> Turn[T]:
        number, name = LEVELS[claim.tenant.priority], claim.tenant.name
        if number not in self._levels:
            self._levels = dict(sorted([*self._levels.items(), (number, _Level())]))
        level = self._levels[number]
        account = level.accounts.get(name) or level.accounts.setdefault(name, _Account())
        if not account.waiting:  # A tenant saves nothing up while it is away.
            account.virtual_time = max(account.virtual_time, level.virtual_time)
            level.waiting.add(account)
        turn = Turn(waiter, claim, number, due, (claim.rank, due, next(self._numbers)), account)
        insort(account.waiting, turn, key=_ORDER)
        level.count += 1
        self.count += 1
        return turn

    def first(self) -> Turn[T]:
        """The next to be served. The queue must not be empty."""
        levels = [level for level in self._levels.values() if level.count]
        owed = (level for level in levels if level.passed_by >= OWED_ONE_IN - 1)
        return next(owed, levels[0]).first()

    def is_owed(self, turn: Turn[T]) -> bool:
        """Whether higher priorities have passed it for long enough."""
        return self._levels[turn.level].passed_by >= OWED_ONE_IN - 1

    def last(self) -> Turn[T]:
        """The one to shed from a full queue."""
        kept = self.count // OWED_ONE_IN
        return next(lv for lv in reversed(self._levels.values()) if lv.count > kept).last()

    def serve(self, turn: Turn[T]) -> None:
        own, tokens = self._levels[turn.level], turn.claim.tokens
        own.virtual_time, own.passed_by = max(own.virtual_time, turn.account.virtual_time), 0.0
        turn.correct(tokens)
        for number, level in self._levels.items():
            if number > turn.level and level.count:
                level.passed_by += min(1.0, tokens / max(1.0, level.first().claim.tokens))
        self.remove(turn)

    def remove(self, turn: Turn[T]) -> None:
        level, waiting = self._levels[turn.level], turn.account.waiting
        turn.is_waiting = False
        del waiting[bisect_left(waiting, turn.order, key=_ORDER)]
        if not waiting:
            level.waiting.remove(turn.account)
        level.count -= 1
        self.count -= 1
        if not self.count:
            self._levels = {}
