"""Keeps the peers' copies of the tenants' accounts in step. `traffic/limits.py` has the rules."""

import asyncio
from collections.abc import Callable, Mapping

from tokenway.peers import Peers
from tokenway.peers.messages import Method, TenantReport, TenantUse
from tokenway_pipeline.base.tenants import Tenant
from tokenway_pipeline.traffic.limits import Limits

# A peer that is frozen or cut off holds up a round for this long, until it counts as dead.
_PATIENCE_SECONDS = 0.5
# For each peer, before a round that only refusals wait for, since a client can flood with those.
_PAUSE_SECONDS = 0.005


class SharedLimits:
    """The limits' `LimitPeers`."""

    def __init__(
        self, peers: Peers, limits: Limits, tenants: Callable[[], Mapping[str, Tenant]]
    ) -> None:
        self._peers = peers
        self._limits = limits
        self._tenants = tenants
        self._spent: dict[str, dict[str, int]] = {}  # by peer and tenant, as last reported
        self._sent: dict[str, tuple[int, int, int]] = {}  # by tenant
        self._next_round = asyncio.Event()
        self._is_wanted, self._is_urgent = asyncio.Event(), False
        limits.peers = self
        peers.bus.on(TenantReport, self._receive)
        peers.bus.at_heartbeat.append(self._repeat)
        peers.bus.at_departure.append(self._forget)
        peers.rpc.register(Method.REPORT_TENANTS, self._report_when_asked)

    @property
    def count(self) -> int:
        return len(self._peers.serving)

    def confer(self, *, is_urgent: bool) -> asyncio.Event:
        self._is_urgent |= is_urgent
        self._is_wanted.set()
        return self._next_round

    async def catch_up(self) -> None:
        """Before the first request, so that a restart forgives no debt."""
        self._report(everything=True)
        await self._peers.rpc.call_within(2 * _PATIENCE_SECONDS, Method.REPORT_TENANTS, True)

    async def hold_rounds(self) -> None:
        while True:
            await self._is_wanted.wait()
            if not self._is_urgent:
                await asyncio.sleep(_PAUSE_SECONDS * self.count)
            over, self._next_round = self._next_round, asyncio.Event()
            self._is_wanted.clear()
            self._is_urgent = False
            accounts = self._limits.accounts.values()
            told = [(g, g.unconfirmed) for a in accounts for g in (a.places, a.held)]
            self._report(everything=False)
            await self._peers.rpc.call_within(_PATIENCE_SECONDS, Method.REPORT_TENANTS, False)
            for gauge, amount in told:
                gauge.unconfirmed -= amount
            over.set()

    async def _report_when_asked(self, everything: bool) -> None:
        """To every peer, and ahead of the answer."""
        self._report(everything=everything)

    def _repeat(self) -> None:
        if self._limits.accounts:
            self._report(everything=True)

    def _report(self, *, everything: bool) -> None:
        uses = {}
        for name, account in self._limits.accounts.items():
            own = account.places.own, account.held.own, account.spent
            if everything or own != self._sent.get(name):
                self._sent[name] = own
                uses[name] = TenantUse(*own, account.debt)
        if everything or uses:
            self._peers.bus.send(TenantReport(uses, everything))

    def _receive(self, peer: str, report: TenantReport) -> None:
        spent = self._spent.get(peer)
        for name, use in report.uses.items():
            account = self._limits.account(self._tenants().get(name) or Tenant(name))
            account.places.peers[peer], account.held.peers[peer] = use.open, use.held
            if spent is None:  # When a stranger spent its tokens is unknown, so its debt stands.
                account.add_debt(max(0.0, use.debt - account.debt))
            else:
                account.add_debt(use.spent - spent.get(name, 0))
        if spent is not None or report.has_every_tenant:
            totals = {name: use.spent for name, use in report.uses.items()}
            self._spent.setdefault(peer, {}).update(totals)

    def _forget(self, peer: str) -> None:
        self._spent.pop(peer, None)
        for account in self._limits.accounts.values():
            account.places.peers.pop(peer, None)
            account.held.peers.pop(peer, None)
