"""Holds each tenant to its `max_concurrent_requests` and `tokens_per_minute`.

A tenant's account has a debt, which grows with each token used and is paid off at the limit's rate.
Its open requests also hold tokens for the output that they may soon make. A request may start
while the debt and the holds together are less than a minute's tokens.

Each peer keeps a copy of the account, from its own requests and the others' reports. Unasked, it
takes only its share of the room that it sees. For more, and before it refuses, it confers with
them. So the peers together pass a limit by at most one request for each peer beyond the first.
"""

import asyncio
import math
from collections.abc import Callable
from typing import Protocol

from tokenway_pipeline.base.errors import LimitError
from tokenway_pipeline.base.tenants import Tenant
from tokenway_pipeline.traffic.usage import Usage

# For each sample. It is about a minute of output from a busy engine.
MOST_HELD_TOKENS = 2048
_COUNT_SECONDS = 0.25
# Peers report at different moments, so one round can count a client's request and also its next.
_ROUNDS_BEFORE_REFUSING = 3


class LimitPeers(Protocol):
    @property
    def count(self) -> int:
        """How many others take requests."""

    def confer(self, *, is_urgent: bool) -> asyncio.Event:
        """Set once every peer has been told of the accounts, and has reported, from now on."""


class Gauge:
    """What open requests take up, and give back at their end: places, or held tokens."""

    __slots__ = ("own", "peers", "unconfirmed")

    def __init__(self) -> None:
        self.own = 0
        self.peers: dict[str, int] = {}
        self.unconfirmed = 0  # taken here, of which some peer may not have heard

    @property
    def total(self) -> int:
        return self.own + sum(self.peers.values())


class Account:
    def __init__(self, tenant: Tenant) -> None:
        self.tenant = tenant
        self.places, self.held = Gauge(), Gauge()
        self.spent = 0  # by this peer, ever
        self._debt, self._paid_at = 0.0, asyncio.get_running_loop().time()
        self._metered: set[Charge] = set()
        self._timer: asyncio.Handle | None = None

    @property
    def debt(self) -> float:
        now, limit = asyncio.get_running_loop().time(), self.tenant.tokens_per_minute
        self._debt = max(0.0, self._debt - (now - self._paid_at) * limit / 60) if limit else 0.0
        self._paid_at = now
        return self._debt

    def update(self, tenant: Tenant) -> None:
        """A lower limit does not make it wait for what the earlier one allowed."""
        debt, old, new = self.debt, self.tenant.tokens_per_minute, tenant.tokens_per_minute
        if old and new and new < old:
            self._debt = min(debt, new * max(1.0, debt / old))
        self.tenant = tenant

    def add_debt(self, tokens: float) -> None:
        """Negative where an estimate was too high."""
        self._debt = max(0.0, self.debt + tokens)

    def free_places(self) -> float:
        return (self.tenant.max_concurrent_requests or math.inf) - self.places.total

    def free_tokens(self) -> float:
        return (self.tenant.tokens_per_minute or math.inf) - self.debt - self.held.total

    def meter(self, charge: "Charge") -> None:
        self._metered.add(charge)
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_COUNT_SECONDS, self._count)

    def stop_metering(self, charge: "Charge") -> None:
        self._metered.remove(charge)

    def _count(self) -> None:
        """One timer for all its streams, so that a token costs nothing."""
        self._timer = None
        for charge in self._metered:
            charge.update()
        if self._metered:
            self._timer = asyncio.get_running_loop().call_later(_COUNT_SECONDS, self._count)

    def refusal(self, gauge: Gauge) -> LimitError:
        tenant = self.tenant
        if gauge is self.places:
            limit, most = "max_concurrent_requests", tenant.max_concurrent_requests
            seconds, detail = 1, "try again when one of them has ended"
        else:
            limit, most = "tokens_per_minute", tenant.tokens_per_minute
            assert most is not None
            seconds = math.floor(-self.free_tokens() * 60 / most) + 1
            detail = f"try again in {seconds}s"
            if held := gauge.total:
                detail = f"{held} tokens are held for the output of its open requests; {detail}"
        message = f"the tenant {tenant.name} has reached its {limit} of {most}; {detail}"
        return LimitError(message, limit, seconds)


class Limits:
    def __init__(self) -> None:
        self.accounts: dict[str, Account] = {}  # by name, so that a reload keeps them
        self.peers: LimitPeers | None = None

    def account(self, tenant: Tenant) -> Account:
        if (account := self.accounts.get(tenant.name)) is None:
            account = self.accounts[tenant.name] = Account(tenant)
        if account.tenant is not tenant:
            account.update(tenant)
        return account

    async def admit(self, tenant: Tenant, usage: Usage) -> "Charge":
        """Raises a LimitError. A tenant that is out of tokens is refused before it is queued."""
        account = self.account(tenant)
        if account.free_tokens() <= 0:
            await self.until_room(account, account.held, account.free_tokens)
        await self.until_room(account, account.places, account.free_places)
        account.places.own += 1
        self.note_taken(account.places, 1, account.free_places())
        return Charge(self, account, usage)

    async def until_room(self, account: Account, gauge: Gauge, free: Callable[[], float]) -> None:
        rounds_without_room = 0
        while True:
            room, others = free(), self.peers.count if self.peers else 0
            if gauge.unconfirmed * others < room:
                return
            rounds_without_room += room <= 0
            peers_may_free_some = room + sum(gauge.peers.values()) > 0
            if (
                not (self.peers and peers_may_free_some)
                or rounds_without_room > _ROUNDS_BEFORE_REFUSING
            ):
                raise account.refusal(gauge)
            await self.peers.confer(is_urgent=room > 0).wait()

    def note_taken(self, gauge: Gauge, amount: int, room: float) -> None:
        """Confers when half of the share is gone, so that a request seldom waits for that."""
        if self.peers and room < math.inf:
            gauge.unconfirmed += amount
            if 2 * gauge.unconfirmed * self.peers.count >= room:
                self.peers.confer(is_urgent=True)


class Charge:
    """One open request's part in its tenant's account."""

    def __init__(self, limits: Limits, account: Account, usage: Usage) -> None:
        self._limits = limits
        self._account = account
        self._usage = usage
        self._spent = self._held = 0
        self._is_metered = False
        self._most_held, self._most_output = 0, 0.0

    async def take_tokens(self) -> None:
        """Once the request is prepared, and so has a size. Raises a LimitError."""
        account, limits = self._account, self._limits
        if account.tenant.tokens_per_minute is None:
            return
        await limits.until_room(account, account.held, account.free_tokens)
        for demand in self._usage.demands():
            most = math.inf if demand.max_new_tokens is None else demand.max_new_tokens
            self._most_output += demand.samples * most
            self._most_held += demand.samples * int(min(most, MOST_HELD_TOKENS))
        self._is_metered = True
        account.meter(self)
        self.update()
        limits.note_taken(account.held, self._spent + self._held, account.free_tokens())

    def update(self) -> None:
        usage = self._usage
        usage.catch_up()
        held = min(self._most_held, max(0, self._most_output - usage.completion_tokens))
        self._set(usage.expected_prompt_tokens() + usage.completion_tokens, int(held))

    def close(self) -> None:
        self._account.places.own -= 1
        if self._is_metered:
            self._account.stop_metering(self)
            self._set(self._usage.tokens(), 0)

    def _set(self, spent: int, held: int) -> None:
        account = self._account
        account.add_debt(spent - self._spent)
        account.spent += spent - self._spent
        account.held.own += held - self._held
        self._spent, self._held = spent, held
