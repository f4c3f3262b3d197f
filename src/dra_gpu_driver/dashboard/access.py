"""Who a caller is, and the part of the cluster that they may see."""

import time
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from threading import Lock

from dra_gpu_driver.kube import reviews
from dra_gpu_driver.kube.api import Api
from dra_gpu_driver.kube.reviews import User
from dra_gpu_driver.kube.sources import Source
from dra_gpu_driver.model.cluster.snapshot import KINDS, Rights
from dra_gpu_driver.usage.cluster_account import ClusterAccount, account_cluster

# The longest that a revoked token or right goes on working.
_TRUST_SECONDS = 30
_MOST_VIEWS_KEPT = 8


class Gatekeeper:
    """Every answer is the API server's. Its methods block, and raise ApiError if there is none."""

    def __init__(self, api: Api, sources: Sequence[Source]) -> None:
        self._api = api
        self._sources = {source.kind: source for source in sources}
        self._threads = ThreadPoolExecutor(8)
        # The last argument of each is the period, so that an answer is forgotten when that ends.
        self._user = lru_cache(1024)(lambda token, _: reviews.authenticate(api, token))
        self._may_scrape = lru_cache(64)(lambda user, _: reviews.may_get_path(api, user, "/metrics"))
        self._may_list = lru_cache(1 << 16)(
            lambda user, kind, namespace, _: reviews.may_list(api, user, self._sources[kind], namespace)
        )
        self._views: OrderedDict[Rights, tuple[ClusterAccount, ClusterAccount]] = OrderedDict()
        self._views_lock = Lock()

    def user(self, token: str) -> User | None:
        return self._user(token, _period())

    def may_scrape(self, user: User) -> bool:
        return self._may_scrape(user, _period())

    def view(self, user: User, account: ClusterAccount) -> tuple[ClusterAccount, Rights]:
        rights = self._rights(user, account)
        if rights.kinds.issuperset(KINDS):
            return account, rights
        with self._views_lock:
            origin, view = self._views.pop(rights, (None, None))
        if view is None or origin is not account:
            view = account_cluster(account.snapshot.seen_with(rights), view, account)
        with self._views_lock:
            self._views[rights] = account, view
            if len(self._views) > _MOST_VIEWS_KEPT:
                self._views.popitem(last=False)
        return view, rights

    def _rights(self, user: User, account: ClusterAccount) -> Rights:
        period = _period()

        def may_list(kind: str, namespace: str = "") -> bool:
            return kind not in self._sources or self._may_list(user, kind, namespace, period)

        def opened_in(namespace: str) -> list[tuple[str, str]]:
            # A pod without its claims would be explained wrongly, so it takes both to see either.
            if not all(kind in everywhere or may_list(kind, namespace) for kind in ("pods", "claims")):
                return []
            kinds = ("pods", "claims", *(["warnings"] if may_list("warnings", namespace) else []))
            return [(kind, namespace) for kind in kinds]

        everywhere = {
            kind for kind, may in zip(KINDS, self._threads.map(may_list, KINDS), strict=True) if may
        }
        if everywhere >= {"pods", "claims", "warnings"}:
            return Rights(frozenset(everywhere))
        namespaces = {namespace for namespace, _ in (*account.snapshot.pods, *account.snapshot.claims)}
        opened = frozenset(pair for pairs in self._threads.map(opened_in, namespaces) for pair in pairs)
        closed = set() if everywhere >= {"pods", "claims"} else {"pods", "claims"}
        return Rights(frozenset(everywhere - closed), opened)


def _period() -> int:
    return int(time.monotonic() / _TRUST_SECONDS)
